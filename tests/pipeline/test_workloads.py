"""Workloads that are commands, that launch nothing, or that run on a card of the recipe's own."""

import json
import shlex
import shutil
import unicodedata

import pytest

from tests import sample
from tests.project import Project

OTHER = '[workloads.other]\nrun = ["python", "other.py"]\n[workloads.main]'
READS = "import os; scale('int32', int(os.environ['N']) + int(kbundle.empty(4).to_numpy().sum()))"
ASKS_THE_CARD = """
    import ctypes, json, subprocess

    cuda, total, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t(), ctypes.c_int()
    cuda.cuInit(0), cuda.cuDeviceGetCount(ctypes.byref(count))
    cuda.cuDeviceTotalMem_v2(ctypes.byref(total), 0)
    nvml, gpu = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
    nvml.nvmlInit_v2(), nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(gpu))
    nvml.nvmlDeviceGetMemoryInfo(gpu, memory := (ctypes.c_uint64 * 3)())
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    mib = int(subprocess.check_output(query).split()[0])
    print("seen", count.value, total.value / 2**30, memory[0] / 2**30, mib / 1024)
    scale("float32", 1000)
"""


@pytest.fixture(scope="module")
def _shipped(tmp_path_factory):
    project = sample.write(Project(tmp_path_factory.mktemp("shipped")))
    project.edit("kbundle.toml", "[workloads.main]", OTHER)
    project.write({"other.py": sample.workload("scale('int32', 8)")}).run("ship")
    return project


@pytest.fixture
def shipped(_shipped, tmp_path):
    return Project(shutil.copytree(_shipped.folder, tmp_path / "project"))


def warnings(report, name):
    return [note for note in report["notes"] if note.startswith(f"warning[{name}]")]


def test_a_command_is_advised_the_flag_and_a_workload_the_key(shipped):
    shipped.write({"workload.py": sample.workload("kbundle.empty(4).to_numpy()")})
    for stage in ("replay", "check"):
        said = shipped.run(stage, "--", "python", "workload.py", status=1).stderr
        assert "`--readback zeros`" in said.rpartition("error: ")[2]
        assert "readback =" not in said
    said = shipped.fails("replay", "--workload", "main")
    assert 'readback = "zeros"' in said
    assert "--readback" not in said


def test_a_command_takes_readback_and_variables_and_a_stale_trace_repeats_them(shipped):
    words = ["--readback", "zeros", "--gpus", "2", "--env", "N=8", "--", "python", "reads.py"]
    shipped.write({"reads.py": sample.workload(READS)})
    assert shipped.json("check", *words)["launches"] == 1
    (first,) = shipped.json("replay", *words)["traces"]
    (second,) = shipped.json("replay", *(word.replace("=8", "=9") for word in words))["traces"]
    assert first["path"] != second["path"]
    (shipped / second["path"]).unlink()
    shipped.edit("kbundle.toml", "THREADS * 100", "THREADS * 200")
    shipped.run("build"), shipped.run("replay")
    assert f"--workload python-reads.py {shlex.join(words)}`" in shipped.fails("prune")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--gpus", "2"], "set `gpus` in its table"),
        (["--readback", "error", "--workload", "main"], "set `readback` in its table"),
        (["--env", "N", "--", "true"], "Write it as NAME=VALUE"),
        (["--env", "=1", "--", "true"], "Write it as NAME=VALUE"),
    ],
)
def test_a_flag_needs_a_command_and_a_variable_a_value(shipped, words, complaint):
    assert complaint in shipped.fails("replay", *words, status=2)


def test_a_workload_that_launches_nothing_is_named_and_its_older_trace_is_replaced(shipped):
    report = shipped.write({"other.py": ""}).json("ship")
    for stage in ("replay", "check"):
        (text,) = warnings(report[stage], "launched-nothing")
        assert "Workload other launched nothing on h100" in text
    assert sample.shipped(shipped) == {("scale", "float", 128, "sm_90")}


def test_check_fails_a_workload_that_launched_when_it_was_shipped_and_no_longer_does(shipped):
    assert "other launched nothing" in shipped.write({"other.py": ""}).fails("check")


def test_it_is_an_error_if_every_workload_launches_nothing_together_or_one_at_a_time(shipped):
    earlier = (shipped / sample.TRACE).read_bytes()
    assert "launched nothing" in shipped.write({"other.py": "", "workload.py": ""}).fails("replay")
    assert (shipped / sample.TRACE).read_bytes() == earlier
    for name in ("main", "other"):
        assert warnings(shipped.json("replay", "--workload", name), "launched-nothing")
    assert "Every workload launched nothing on h100" in shipped.fails("prune")


def test_a_miss_in_a_library_gives_the_line_of_each_test_that_led_to_it(shipped):
    library = sample.workload("def double(): scale('float32', 8), kernels['fill'].warm(X, 1)")
    tests = "import lib\n\ndef test_a():\n    lib.double()\n\ndef test_b():\n    lib.double()\n"
    shipped.write({"lib.py": library + "\nX = kbundle.meta(8)", "test_lib.py": tests})
    words = ["check", "--", "python", "-m", "pytest", "-q", "-p", "no:xdist", "test_lib.py"]
    said = shipped.run(*words, status=1).stdout
    assert "lib.py:5 (" in said
    assert "Called from test_lib.py:4, test_lib.py:7" in said


def test_a_miss_in_an_installed_package_gives_the_programs_line(shipped):
    library = sample.workload("def fill(): kernels['fill'].warm(kbundle.meta(8), 1)")
    shipped.write({"env/site-packages/lib.py": library, "app.py": "import lib\nlib.fill()"})
    words = ["check", "--env", "PYTHONPATH=env/site-packages", "--", "python", "app.py"]
    (miss,) = shipped.json(*words, status=1)["misses"]
    assert (miss["file"], miss["line"]) == ("env/site-packages/lib.py", 5)
    assert (miss["caller_file"], miss["caller_line"]) == ("app.py", 2)


def test_a_name_with_decomposed_accents_is_shipped_as_it_is_spelled(shipped):
    name = unicodedata.normalize("NFD", "démo")
    shipped.edit("kbundle.toml", '"demo"', f'"{name}"')
    shipped.edit("kbundle.toml", OTHER, f'[workloads."{name}"]')
    shipped.edit("workload.py", "demo", name)
    shipped.run("ship")
    assert sample.shipped(shipped, f"{name}.kbundle") == {("scale", "float", 128, "sm_90")}
    shipped.run("init", name, "--device", "h100", "--", "true")
    assert f'name = "{name}"' in (shipped / name / "kbundle.toml").read_text()


def test_the_driver_and_nvml_report_a_cards_memory_and_a_change_outdates_its_trace(project):
    card = '{ name = "Lab", capability = 9.0, sm_count = 7 }'
    sample.write(project, ASKS_THE_CARD)
    project.edit("kbundle.toml", 'targets = ["sm_90"]', f"devices = [{card}]\n[capture]")
    project.run("build")
    borrowed = project.run("replay")
    assert "seen 1 79.0 79.0 79.0" in borrowed.stderr
    assert "warning[card-memory]: The dry run gave Lab 79 GiB" in borrowed.stdout
    project.edit("kbundle.toml", "sm_count = 7", 'sm_count = 7, memory = "49140 MiB"')
    assert "before the `memory` of lab changed" in project.fails("prune")
    own = project.run("replay", "--gpus", "3", "--", "python", "workload.py")
    assert "seen 3 47.0 47.0 47.0" in own.stderr
    assert "card-memory" not in own.stdout


def test_a_trace_from_before_its_card_was_built_in_counts_until_a_replay_replaces_it(project):
    card = '{ name = "NVIDIA H20", capability = 9.0, sm_count = 78 }'
    sample.write(project).edit("kbundle.toml", 'targets = ["sm_90"]', f"devices = [{card}]")
    project.run("build"), project.run("replay")
    traces = project / "kbundle-out/traces"
    (traces / "main.h20.json").rename(traces / "main.nvidia-h20.json")
    assert project.json("prune")["candidates"] == 1
    project.run("replay")
    assert [path.name for path in traces.iterdir()] == ["main.h20.json"]
    assert json.loads((traces / "main.h20.json").read_text())["device"]["name"] == "NVIDIA H20"
