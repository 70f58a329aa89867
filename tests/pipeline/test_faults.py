"""Whatever happens to a run, earlier files stay whole and nothing is left running."""

import contextlib
import errno
import os
import resource
import shutil
import signal
import time

import psutil
import pytest

from tests import sample
from tests.project import Project

KEPT = (sample.BUNDLE, sample.BUILD, sample.TRACE)
STALL = """
    import os, pathlib, time
    scale("int32", 8)
    if pathlib.Path("stall").exists():
        os.fork() or pathlib.Path("signals/stalled").touch()
        time.sleep(600)
"""
# Each level doubles the instantiations, so this outlasts any test.
ENDLESS = """
#if SLOW
template <int N, long K> struct Slow {
    enum { v = Slow<N - 1, 2 * K>::v + Slow<N - 1, 2 * K + 1>::v };
};
template <long K> struct Slow<0, K> { enum { v = 0 }; };
static_assert(Slow<24, 1>::v == 0);
#endif
"""


@pytest.fixture(scope="module")
def _shipped(tmp_path_factory):
    project = sample.write(Project(tmp_path_factory.mktemp("shipped")), STALL)
    project.run("ship")
    return project


@pytest.fixture
def shipped(_shipped, tmp_path):
    """A shipped project, which the test must leave as it found it."""
    project = Project(shutil.copytree(_shipped.folder, tmp_path / "project"))
    (tmp_path / "tmp").mkdir()
    yield project
    assert not list(project.folder.rglob("*.tmp"))


def contents(project):
    return [(project / name).read_bytes() for name in KEPT]


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def interrupt(project, words, when, how):
    """Signal a command once `when(children)` holds, and check that it leaves nothing behind."""
    scratch = project.folder.parent / "tmp"
    process = project.spawn(
        *words,
        env={"TMPDIR": str(scratch)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    eventually(lambda: when(psutil.Process(process.pid).children(recursive=True)))
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(how)
    _, errors = process.communicate()
    assert process.returncode == (130 if how == signal.SIGINT else -how)
    assert "Traceback" not in errors
    assert children
    eventually(lambda: not any(map(running, children)) and not list(scratch.iterdir()))


both = pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])


@both
def test_an_interrupted_build_keeps_its_finished_batches(shipped, cold_cache, how):
    earlier = contents(shipped)
    shipped.edit("kernels.cu", "template", ENDLESS + "template")
    shipped.edit("kbundle.toml", "grid = 1", "grid = 1\ndefines = { SLOW = 1 }")

    def first_batch_is_cached(_):
        return sum(path.is_file() for path in cold_cache.rglob("[!.]*")) == 2

    interrupt(shipped, ["build", "-j1"], first_batch_is_cached, how)
    assert contents(shipped) == earlier
    shipped.edit("kbundle.toml", "SLOW = 1", "SLOW = 0")
    report = shipped.json("build")
    assert (report["cached"], report["compiled"]) == (4, 1)


@both
@pytest.mark.parametrize("stage", ["replay", "check"])
def test_an_interrupted_workload_goes_with_its_children(shipped, stage, how):
    earlier = contents(shipped)
    (shipped / "stall").touch()
    shipped.edit("kbundle.toml", "run =", 'writes = ["signals"]\nrun =')
    interrupt(shipped, [stage], lambda _: (shipped / "signals/stalled").exists(), how)
    assert contents(shipped) == earlier


@both
def test_an_interrupted_prune_leaves_the_previous_bundle_alone(shipped, cold_cache, how):
    earlier = contents(shipped)

    def worker_is_frozen(children):
        with contextlib.suppress(psutil.Error):
            for child in children:
                if "kbundle.compiler.worker" in child.cmdline():
                    child.suspend()
                    return True
        return False

    interrupt(shipped, ["prune"], worker_is_frozen, how)
    assert contents(shipped) == earlier
    shipped.run("prune")
    assert contents(shipped) == earlier


@pytest.mark.parametrize("stage", ["build", "replay", "prune"])
def test_a_disk_that_fills_at_the_last_moment_loses_nothing(shipped, stage, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    shipped.edit("kbundle.toml", "grid = 1", "grid = 1\nkeep = true")
    shipped.edit("workload.py", '"int32", 8', '"int32", 9')
    earlier = contents(shipped)
    monkeypatch.setattr(os, "fsync", full)
    assert "cannot write: No space left on device" in shipped.fails(stage)
    assert contents(shipped) == earlier


@pytest.mark.parametrize("stage", ["build", "replay", "prune"])
def test_a_disk_with_no_room_at_all_is_an_error_and_loses_nothing(shipped, cold_cache, stage):
    earlier = contents(shipped)
    process = shipped.spawn(
        stage, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    )
    _, errors = process.communicate()
    assert (process.returncode, "File too large" in errors, "Traceback" in errors) == (
        1,
        True,
        False,
    )
    assert contents(shipped) == earlier


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (
            "[128, 256]",
            ", ".join([str([*range(99)]), *(f"{n} = {[*range(99)]}" for n in "ABCD")]),
            "limit is 1,000,000",
        ),
        ("[128, 256]", f"{[*range(500)]}, A = {[*range(500)]}", "limit of 250,000"),
        ("n <= THREADS * 100", "1 + " * 10**6 + "1", "limit is 2000"),
        ("n <= THREADS * 100", "THREADS ** THREADS ** THREADS", "too large"),
    ],
    ids=["declared", "built", "long", "large"],
)
def test_a_recipe_past_a_limit_is_refused_under_a_memory_cap(project, old, new, words):
    sample.write(project).edit("kbundle.toml", old, new)
    cap = 500 << 20
    process = project.spawn(
        "build", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    )
    _, errors = process.communicate()
    assert (process.returncode, words in errors) == (2, True), errors
