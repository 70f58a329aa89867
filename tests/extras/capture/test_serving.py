"""What a served program gets when the bundle has its kernels, and when it does not."""

import hashlib
import json
import shutil
import signal
import subprocess
import sys

import pytest
from filelock import FileLock

from tests.extras.capture.program import Program, script

FILES = {
    "settings.py": "OFFSET = 5\n",
    "helpers.py": """
        import triton

        @triton.jit
        def shift(x):
            return x + 1
    """,
    "main.py": script("""
        import sys
        import helpers, settings
        SCALE = tl.constexpr(2)

        @triton.jit
        def fill(x, n, BLOCK: tl.constexpr):
            tl.store(x + tl.arange(0, BLOCK), helpers.shift(n) * SCALE + settings.OFFSET)

        for n, block in eval(sys.argv[1]) if sys.argv[1:] else [(32, 32), (7, 32)]:
            fill[(1,)](Buffer(), n, BLOCK=block)
    """),
}


@pytest.fixture
def app(shared_folder, tmp_path):
    """A copy of a project that is shipped once for the whole run."""
    with FileLock(shared_folder / "served.lock"):
        if not (shared_folder / "served" / "app.kbundle").exists():
            Program(shared_folder / "served").capture(FILES).json("ship")
    copy = Program(shutil.copytree(shared_folder / "served", tmp_path / "moved"))
    copy.script = "main.py"
    return copy


def test_moving_a_function_or_its_project_changes_nothing(app):
    app.edit("helpers.py", "import triton", "import triton\n\n\n# Moved down.\n")
    assert app.served().launches == app.stock().launches


@pytest.mark.parametrize(
    ("edit", "difference"),
    [
        (("main.py", "* SCALE", "- SCALE"), "the definition of main.fill differs"),
        (("main.py", "r(2)", "r(3)"), "SCALE in main.fill differs (shipped 2, now 3)"),
        (("helpers.py", "x + 1", "x + 2"), "the definition of helpers.shift differs"),
        (("settings.py", "5", "66"), "settings in main.fill differs"),
    ],
)
def test_a_changed_kernel_helper_or_global_is_a_miss_that_names_it(app, edit, difference):
    app.edit(*edit)
    assert f"has main.fill from other source: {difference}." in app.served(status=1).stderr
    assert f"before {edit[0]} changed" in app.fails("prune")


def test_on_a_miss_triton_compiles_with_one_warning_for_each_kernel(app):
    calls = [(32, 64), (32, 32), (32, 128)]
    served = app.served(calls, on_miss="compile")
    assert served.launches == app.stock(calls).launches
    assert served.stderr.count("Triton compiles instead") == 1
    assert "main.py:" in served.stderr


def test_a_miss_names_only_what_differs_and_its_log_adds_the_candidate_elsewhere(app, tmp_path):
    log, calls = tmp_path / "misses.jsonl", [(1, 32), (7, 64)]
    error = app.served(calls, status=1, KBUNDLE_MISS_LOG=str(log)).stderr
    assert "has no main.fill with BLOCK=64 for sm_90a (the nearest has BLOCK=32)" in error
    reasons = [json.loads(line)["reason"] for line in log.read_text().splitlines()]
    assert reasons == ["fewer assumptions", "miss"]
    app.edit("helpers.py", "x + 1", "x + 22")
    app.json("replay")
    assert app.json("prune", "--trace", log)["candidates"] == 4
    assert app.served(calls).launches == app.stock(calls).launches


def test_another_triton_is_a_miss(app):
    app.write({"triton-3.9.99.dist-info/METADATA": "Name: triton\nVersion: 3.9.99\n"})
    backends = "[triton.backends]\nnvidia = triton.backends.nvidia\n"
    app.write({"triton-3.9.99.dist-info/entry_points.txt": backends})
    assert "and this is Triton 3.9.99" in app.served(status=1).stderr
    assert "and this is Triton 3.9.99" in app.served(on_miss="compile").stderr


@pytest.mark.parametrize("place", [30, 100])
def test_a_damaged_bundle_follows_on_miss_and_says_so_once(app, place):
    data = bytearray((app / "app.kbundle").read_bytes())
    data[place] ^= 1
    app.write({"app.kbundle": bytes(data)})
    assert "app.kbundle is damaged" in app.served(status=1).stderr
    served = app.served(on_miss="compile")
    assert served.launches == app.stock().launches
    assert served.stderr.count("is damaged") == 1


def test_a_bundle_with_nothing_for_this_gpu_follows_on_miss(app):
    assert "Add sm_80 to `devices`" in app.served(device="a100", status=1).stderr
    served = app.served(device="a100", on_miss="compile")
    assert (len(served.launches), served.stderr.count("has nothing for NVIDIA A100")) == (2, 1)


def test_a_pin_is_held(app):
    digest = hashlib.sha256((app / "app.kbundle").read_bytes()).hexdigest()
    assert len(app.served(flags=["--sha256", digest]).launches) == 2
    assert (
        "not the bundle that was pinned"
        in app.served(flags=["--sha256", "0" * 64], status=1).stderr
    )


def test_serve_covers_the_process_and_its_children_and_runs_no_tool(app):
    app.write({
        "server.py": """
            import subprocess, sys
            import kbundle, triton
            started = []
            sys.addaudithook(lambda name, args: name == "subprocess.Popen" and started.append(args))
            served = kbundle.serve("app.kbundle", on_miss="error")
            import main
            result = vars(served.stats), started.copy()
            child = "import sys; sys.argv[1:] = ['[(1, 256)]']; import main"
            env = {**__import__("os").environ, "PYTHONPATH": ":".join(sys.path)}
            failed = subprocess.run([sys.executable, "-c", child], env=env, capture_output=True)
            assert b"KernelMissingError" in failed.stderr, failed.stderr
        """
    })  # fmt: skip
    app.script = "server.py"
    stats, started = app.stock().result
    assert (stats["loads"], stats["misses"], stats["compiles"], started) == (1, 0, 0, [])
    assert stats["resident_bytes"] > 0


def test_launches_join_a_stream_capture(app):
    app.write({
        "graphed.py": """
            import triton
            from tests.runtime.probes import capture, new_stream
            stream = new_stream()
            import main
            triton.runtime.driver.active.get_current_stream = lambda device: stream
            with capture(stream) as replay:
                main.fill[(3,)](main.Buffer(), 32, BLOCK=32)
            replay(), replay()
        """
    })  # fmt: skip
    app.script = "graphed.py"
    assert [launch[2][0][0] for launch in app.served().launches] == [1, 1, 3, 3]


def test_run_becomes_the_command(app):
    program = "import os, signal; print(os.getpid(), flush=True); signal.pause()"
    process = app.spawn("run", "app.kbundle", "--", sys.executable, "-c", program)
    assert int(process.stdout.readline()) == process.pid
    process.terminate()
    process.communicate()
    assert process.returncode == -signal.SIGTERM
    for words, status in [(["sh", "-c", "exit 7"], 7), (["no-such-program"], 127)]:
        process = app.spawn("run", "app.kbundle", "--", *words, stderr=subprocess.DEVNULL)
        process.communicate()
        assert process.returncode == status


def test_reports_treat_captured_kernels_like_any_others(app):
    shutil.copy(app / "app.kbundle", app / "old.kbundle")
    listed = app.json("inspect", "app.kbundle")
    assert [item["params"] for item in listed["candidates"]].count(
        {"x": "*fp32:16", "n": "i32", "BLOCK": 32}
    ) == 1
    why = app.json("why", "app.kbundle", "main.fill")
    assert [item["kept_by"] for item in why["candidates"]] == [["main on h100"]] * 2
    app.edit("settings.py", "5", "66")
    app.edit("main.py", "(7, 32)", "(7, 64)")
    assert [miss["file"] for miss in app.json("check", status=1)["misses"]] == ["main.py"] * 2
    app.json("ship")
    changes = app.json("diff", "old.kbundle", "app.kbundle")
    # The code for any n with BLOCK=32 is no longer launched, but stays because n varied.
    assert [len(changes[kind]) for kind in ("added", "dropped", "recompiled")] == [1, 0, 2]
    app.edit("kbundle.toml", 'name = "app"', 'name = "app"\nmax_size = 100')
    assert "main.fill for sm_90a" in app.fails("prune")
