import json

import psutil
import pytest

from kbundle import Candidate
from tests import double as driver_double
from tests import sample
from tests.project import ROOT


@pytest.fixture
def replayed(project):
    """Replays a workload, and gives how often each of its candidates was launched."""
    sample.write(project).run("build")

    def replayed(body, *words, trace=sample.TRACE):
        project.write({"workload.py": sample.workload(body)}).run("replay", *words)
        launches = json.loads((project / trace).read_text())["launches"]
        return {(*item["params"].values(), *item["bucket"]): item["count"] for item in launches}

    return replayed


def test_a_trace_has_hashes_parameters_buckets_and_counts_in_a_stable_order(project, replayed):
    counts = replayed("for n in (20000, 1000, 1024, 10): scale('int32', n)")
    assert counts == {("int", 128, 16): 1, ("int", 128, 1024): 2, ("int", 256, 32768): 1}
    text = (project / sample.TRACE).read_text()
    assert Candidate("scale", {"T": "int", "THREADS": 256}).hash in text
    replayed("for n in (10, 1024, 1000, 20000): scale('int32', n)")
    assert (project / sample.TRACE).read_text() == text


def test_each_device_is_replayed_with_its_own_limits(project):
    sample.write(project).edit("kbundle.toml", '["sm_90"]', '["sm_80"]\ndevices = ["a100", "l4"]')
    project.edit("kbundle.toml", "tune_by", 'shared = "160000 if THREADS == 128 else 0"\ntune_by')
    project.run("ship")
    kept = {
        c["params"]["THREADS"]: c["kept_by"]
        for c in project.json("inspect", sample.BUNDLE)["candidates"]
    }
    assert kept == {128: ["main on a100"], 256: ["main on l4"]}


def test_a_huge_model_replays_in_no_memory(replayed):
    body = """
        weights = [kbundle.empty((70, 10**9), "float32") for _ in range(100)]
        kernels["scale"](weights[7][3, 64:1064], 1000)
    """
    assert replayed(body) == {("float", 128, 1024): 1}


def test_children_count_however_they_start_and_end(replayed):
    body = """
        import multiprocessing, os, signal, subprocess, sys

        def killed():
            scale("int32", 8)
            os.kill(os.getpid(), signal.SIGKILL)

        if sys.argv[1:]:
            import time; time.sleep(0.3)
            scale("int32", 64)
        elif __name__ == "__main__":
            scale("float32", 1)
            if not (pid := os.fork()):
                scale("float32", 1), scale("float32", 2)
                os._exit(3)
            os.waitpid(pid, 0)
            child = multiprocessing.get_context("spawn").Process(target=killed)
            child.start(), child.join()
            subprocess.Popen([sys.executable, __file__, "orphan"])
    """
    expected = {("float", 128, 1): 2, ("float", 128, 2): 1, ("int", 128, 8): 1, ("int", 128, 64): 1}
    assert replayed(body) == expected


def test_threads_lose_no_count(replayed):
    body = """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: [scale("int32", 8) for _ in range(2000)], range(4)))
    """
    assert replayed(body) == {("int", 128, 8): 8000}


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("scale('float32', 8); raise SystemExit(3)", "exited with status 3"),
        ("scale('float32', 8); import os; os.abort()", "killed by signal 6"),
        ("import atexit; atexit.register(print, 'bye'); 1 / 0", "status 1: ZeroDivisionError"),
        ("pass", "launched nothing on h100"),
        ("kbundle.empty(4).to_numpy()", "A dry run has no results to read back"),
        ("kernels['fill'](kbundle.empty(4, 'int32'), 1)", "argument 'x' holds int32"),
        ("kernels['fill'](kbundle.empty(4), 1, block=2048)", "sm_90 that can run this call"),
    ],
)
def test_a_failed_workload_leaves_the_earlier_trace(project, replayed, body, complaint):
    replayed("scale('int32', 8)")
    earlier = (project / sample.TRACE).read_bytes()
    project.write({"workload.py": sample.workload(body)})
    assert complaint in project.run("replay", status=1).stderr
    assert (project / sample.TRACE).read_bytes() == earlier


def test_a_timeout_stops_the_workload_and_its_children(project):
    sample.write(project).write({"slow.sh": "sleep 600 & echo $! > pid; wait"})
    slow = '["sh", "slow.sh"]\ntimeout = 1\nwrites = ["."]'
    project.edit("kbundle.toml", '["python", "workload.py"]', slow)
    project.run("build")
    assert "passed its timeout of 1 s" in project.fails("replay")
    pid = int((project / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_workload_may_opt_in_to_zeros_and_its_trace_says_so(project, replayed):
    project.edit("kbundle.toml", "run =", 'readback = "zeros"\nenv = { N = 8 }\nrun =')
    body = (
        "import os; scale('int32', int(os.environ['N']) + int(kbundle.empty(4).to_numpy().sum()))"
    )
    assert replayed(body) == {("int", 128, 8): 1}
    assert json.loads((project / sample.TRACE).read_text())["readback"] == "zeros"


def test_the_recipes_bundle_is_known_by_the_name_inside_it_and_its_pin_is_set_aside(
    project, replayed
):
    project.run("ship")
    (project / "renamed.bin").write_bytes((project / sample.BUNDLE).read_bytes())
    body = "kernels = kbundle.load('renamed.bin', sha256='0' * 64); scale('int32', 8)"
    assert replayed(body) == {("int", 128, 8): 1}


def test_another_recipes_bundle_is_not_traced(project, replayed):
    project.write({"other.toml": (project / "kbundle.toml").read_text().replace("demo", "other")})
    project.run("build", "other.toml")
    body = """
        scale("int32", 8)
        kernels = kbundle.load("kbundle-out/other.all.kbundle")
        scale("float32", 8)
    """
    assert replayed(body) == {("int", 128, 8): 1}


def test_a_test_suite_under_xdist_is_a_workload(project, replayed):
    body = """
        import pytest

        @pytest.mark.parametrize("n", [1, 2, 4, 8])
        def test_scale(n):
            with kbundle.dry_run("a100"):
                scale("int32", n)
    """
    words = ["--workload", "suite", "--", "pytest", "-q", "-n2", "workload.py"]
    counts = replayed(body, *words, trace="kbundle-out/traces/suite.h100.json")
    assert counts == {("int", 128, n): 1 for n in (1, 2, 4, 8)}
    project.write({"workload.py": sample.workload("scale('float32', 8)")}).run("ship")
    assert sample.shipped(project) == {("scale", t, 128, "sm_90") for t in ("int", "float")}


def test_on_device_launches_for_real_and_stands_in_for_its_capability(project):
    body = """
        from tests.double import Double
        scale("int32", 8)
        assert len(Double.attach().launches) == 1 and not kbundle.is_dry_run()
    """
    sample.write(project, body).edit("kbundle.toml", '["sm_90"]', '["sm_90"]\ndevices = "h200"')
    project.run("build")
    env = driver_double.environment([driver_double.H100]) | {"PYTHONPATH": str(ROOT)}
    replay = project.spawn("replay", "--on-device", env=env)
    assert replay.wait() == 0, replay.communicate()
    assert json.loads((project / sample.TRACE).read_text())["on_device"] is True
    assert project.json("prune")["candidates"] == 1


def test_a_workloads_output_stays_off_stdout(project, replayed):
    project.write({"workload.py": sample.workload("print('[red]hi\\x1b]0;x'); scale('int32', 8)")})
    result = project.run("replay", "--json")
    assert json.loads(result.stdout)["candidates"] == 1
    assert "[red]hi]0;x" in result.stderr
