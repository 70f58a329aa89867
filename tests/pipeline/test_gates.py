"""Gates and reports that once could have said the wrong thing."""

import hashlib
import json
import resource
import shutil
import time
from pathlib import Path

import psutil
import pytest

from kbundle.bundle.reader import Bundle
from tests import sample
from tests.project import Project


@pytest.fixture
def shipped(project):
    sample.write(project).run("ship")
    return project


@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("include/deep/two.h", "2", "3", "include/deep/two.h changed"),
        ("kbundle.toml", "scale<{T}, {THREADS}>", "scale<{T},{THREADS}>", "kernels.scale changed"),
        ("kbundle.toml", "[compile]", "[compile]\ndefines = { A = 1 }", "kernels.scale changed"),
        (
            "kbundle.toml",
            "[compile]",
            '[compile]\noptions = ["-ftz=true"]',
            "kernels.scale changed",
        ),
    ],
)
def test_check_notes_what_changed_and_fresh_fails_on_it(shipped, file, old, new, named):
    assert shipped.json("check", "--fresh")["notes"] == []
    shipped.edit(file, old, new)
    assert named in shipped.json("check")["notes"][0]
    assert named in shipped.fails("check", "--fresh")


def test_fresh_sees_a_header_that_shadows_another_and_no_other_new_file(shipped):
    shipped.write({"notes.h": "", "include/other.h": ""}).run("check", "--fresh")
    assert "factor.h changed" in shipped.write({"factor.h": ""}).fails("check", "--fresh")


def test_fresh_fails_if_it_cannot_compare(shipped):
    (shipped / "kernels.cu").unlink()
    assert shipped.json("check")["notes"] == []
    assert "this machine lacks kernels.cu" in shipped.fails("check", "--fresh")
    shutil.copytree(Path(__file__).parents[1] / "formats/v1", shipped.folder, dirs_exist_ok=True)
    assert "an earlier release made it" in shipped.fails("check", "--fresh")


def test_a_wrong_pin_is_noted_with_the_right_one(shipped):
    right = hashlib.sha256((shipped / sample.BUNDLE).read_bytes()).hexdigest()
    shipped.edit("workload.py", '.kbundle")', f'.kbundle", sha256="{"0" * 64}")')
    (note,) = shipped.json("check")["notes"]
    assert note.startswith("warning[wrong-pin]: workload.py:2 pins")
    assert right in note
    assert right in shipped.fails("check", "--fresh")
    shipped.edit("workload.py", "0" * 64, right)
    shipped.run("check", "--fresh")


def test_commands_with_one_name_keep_a_trace_each(shipped):
    bodies = {"a/run.py": "scale('int32', 8)", "b/run.py": "kernels['fill'](kbundle.empty(32), 1)"}
    shipped.write({name: sample.workload(body) for name, body in bodies.items()})
    for name in [*bodies, *bodies]:
        shipped.run("replay", "--", "python", name)
    assert len(list((shipped / "kbundle-out/traces").iterdir())) == 3
    assert shipped.json("prune")["candidates"] == 3


@pytest.mark.parametrize(
    "how", ["load('../other/kernels.kbundle')", "jit('../other')", "load('copy')"]
)
def test_two_recipes_with_no_name_keep_their_own_bundles(tmp_path, how):
    def recipe(folder, kernel, body):
        table = f'targets = ["sm_90"]\n[kernels.{kernel}]\nsource = "k.cu"\nentry = "k"\n'
        table += 'grid = 1\nblock = 1\n[workloads.main]\nrun = ["python", "w.py"]\n'
        own = f"import kbundle\nkbundle.load('kernels.kbundle')['{kernel}']()\n"
        files = {"kbundle.toml": table, "k.cu": "__global__ void k() {}", "w.py": own + body}
        return Project(tmp_path / folder).write(files)

    recipe("other", "theirs", "").run("ship")
    mine = recipe("mine", "ours", f"kbundle.{how}['theirs']()")
    shutil.copy(tmp_path / "other/kernels.kbundle", mine / "copy")
    assert mine.json("ship")["check"]["launches"] == 1


def test_threads_that_each_load_the_bundle_lose_no_launch(shipped):
    body = """
        import kbundle, sys, threading
        sys.setswitchinterval(1e-6)
        barrier, _ = threading.Barrier(8), kbundle.load

        def work():
            barrier.wait()
            kbundle.load("demo.kbundle")["scale"](kbundle.empty(8), 8)

        for thread in [threading.Thread(target=work) for _ in range(8)]:
            thread.start()
    """
    shipped.write({"workload.py": body})
    assert [shipped.json("replay")["traces"][0]["launches"] for _ in range(3)] == [8] * 3


def is_gone(pid):
    for _ in range(100):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


@pytest.mark.parametrize("start", ["setsid env -i sleep 600 &", "(setsid sleep 600 &\n"])
def test_a_timeout_stops_children_in_sessions_of_their_own(shipped, start):
    shipped.write({"slow.sh": f"{start} echo $! > pid{')' * start.count('(')}; sleep 600"})
    slow = '["sh", "slow.sh"]\ntimeout = 1\nwrites = ["."]'
    shipped.edit("kbundle.toml", '["python", "workload.py"]', slow)
    assert "passed its timeout" in shipped.fails("replay")
    assert is_gone(int((shipped / "pid").read_text()))


def test_they_are_stopped_if_kbundle_is_killed_too(shipped):
    shipped.write({"slow.sh": "setsid sleep 600 & echo $!; wait"})
    process = shipped.spawn("replay", "--", "sh", "slow.sh")
    pid = next(int(line) for line in process.stderr if line.strip().isdigit())
    process.kill()
    process.communicate()
    assert is_gone(pid)


ASSERTING = """
    #include <assert.h>
    __constant__ int w[2] = {1, 2};
    __device__ int unread = 4;
    template <int N> __global__ void k(int* x) { assert(*x > N); printf("%d\\n", N); }
    __global__ void reads(int* x) { *x = w[*x]; }
    __global__ void scales(double* x) { *x = *x * 1.23456789 + 9.87654321; }
    __global__ void plain(int* x) { *x = 1; }
"""
TABLES = """
    targets = ["sm_80", "sm_90"]
    [kernels.k]
    source = "k.cu"
    entry = "k<{N}>"
    tune = { N = [1, 2, 3, 4] }
    keep = true
    [kernels.rest]
    source = "k.cu"
    entry = "[rsp]*"
    keep = true
"""


MOVED_CONSTANTS = """
    template <int N> __constant__ int table[4] = {N, 2, 3, 4};
    template <int N> __global__ void k(int* x) { *x = table<N>[*x]; }
    __global__ void plain() {}
"""


@pytest.mark.parametrize("source", [ASSERTING, MOVED_CONSTANTS], ids=["assert", "constant"])
def test_a_kernels_identity_ignores_its_batch(project, monkeypatch, tmp_path, source):
    project.write({"k.cu": source, "kbundle.toml": TABLES})
    found = []
    for jobs in (1, 4):
        monkeypatch.setenv("KBUNDLE_CACHE", str(tmp_path / f"cache{jobs}"))
        bundle = Bundle(project / project.json("build", "-j", jobs)["bundle"])
        found.append([variant.function for variant in bundle.variants("k")])
    found.append(
        [v.function for v in Bundle(project / project.json("prune")["bundle"]).variants("k")]
    )
    assert len({tuple(function.code for function in functions) for functions in found}) > 1
    (identities,) = {tuple(function.identity for function in functions) for functions in found}
    assert len(set(identities)) == 8


@pytest.mark.parametrize(
    ("old", "new", "kernels"),
    [
        ("{1, 2}", "{5, 9}", {"reads"}),
        ("54321", "54329", {"scales"}),
        ("%d", "%x", {"k"}),
        ("= 4", "= 5", set()),
        ("void plain", "void __launch_bounds__(64) plain", {"plain"}),
    ],
)
def test_diff_lists_the_kernels_whose_data_changed(project, old, new, kernels):
    project.write({"k.cu": ASSERTING, "kbundle.toml": TABLES}).run("ship")
    (project / "kernels.kbundle").rename(project / "old.kbundle")
    project.edit("k.cu", old, new)
    project.run("ship")
    changed = project.json("diff", "old.kbundle", "kernels.kbundle")["recompiled"]
    assert {(c["kernel"], c["target"]) for c in changed} == {
        (kernel, target) for kernel in kernels for target in ("sm_80", "sm_90")
    }


def test_a_variable_that_macro_variants_do_not_share_is_reported(project):
    source = """
        __device__ int total;
        __global__ void k(int* x) { if (WRITE) total = *x; else *x = total; }
    """
    table = '[kernels.k]\nsource = "k.cu"\nentry = "k"\nparams = { WRITE = [0, 1] }'
    project.write({"k.cu": source, "kbundle.toml": f'targets = ["sm_90"]\n{table}'})
    assert "`total` has 2 copies" in project.json("build")["notes"][0]


@pytest.mark.parametrize("flags", [["--json"], []])
def test_a_full_stdout_is_an_error_like_any_other(shipped, flags):
    with open("/dev/full", "w") as full:
        process = shipped.spawn("inspect", sample.BUNDLE, *flags, stdout=full)
    (line,) = process.communicate()[1].splitlines()
    assert (process.returncode, "Cannot write the report" in line) == (1, True)


@pytest.mark.parametrize(
    "huge", ["misses.jsonl", "include/factor.h", "kbundle.toml", "tuning.json"]
)
def test_a_huge_input_is_refused_by_the_limit(shipped, huge):
    with open(shipped.write({"misses.jsonl": ""}) / huge, "ab") as file:
        file.truncate(2 << 30)
    limit = lambda: resource.setrlimit(resource.RLIMIT_AS, (1_500_000 << 10,) * 2)  # noqa: E731
    _, errors = shipped.spawn("prune", "--trace", "misses.jsonl", preexec_fn=limit).communicate()
    assert f"{huge}: cannot read: it is over the limit of 256 MiB" in errors


def test_a_device_may_have_any_name_that_a_driver_gives(shipped):
    device = 'devices = [{ name = "Orin (nvgpu)", capability = "9.0", sm_count = 16 }]'
    shipped.edit("kbundle.toml", "[compile]", f"{device}\n[compile]")
    assert shipped.json("replay")["traces"][0]["device"] == "orin-nvgpu"


def test_reports_and_misses_show_only_the_constants_that_vary(shipped):
    constants = ", ".join(f"CONSTANT_{number} = 1" for number in range(20))
    shipped.edit("kbundle.toml", '"int"] }', f'"int"], {constants} }}')
    shipped.run("ship")
    shipped.write({"other.py": sample.workload("scale('int32', 8)")})
    (miss,) = shipped.json("check", "--", "python", "other.py", status=1)["misses"]
    assert "has no scale with T=int, ... for sm_90 (it has (T=float, ...))" in miss["message"]
    assert "CONSTANT" not in shipped.run("inspect", sample.BUILD, "--all").stdout
    assert "CONSTANT_19" in json.dumps(shipped.json("inspect", sample.BUILD))


def test_a_condition_that_fails_for_a_kernel_with_no_parameters_says_so_plainly(shipped):
    shipped.edit("kbundle.toml", "grid = 1", 'grid = 1\nwhere = ["1//0"]')
    assert shipped.fails("build", status=2).endswith("Correct it.\n")
