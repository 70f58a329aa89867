"""`kbundle run --stats` counts for all of a program's processes, and changes nothing else."""

import json
import os
import shutil
import signal
import sys

import pytest
from filelock import FileLock

from tests import double
from tests.jits.conftest import App
from tests.project import Project

FAMILY = """
    import subprocess
    fill(X, 1001, BLOCK=32)
    if sys.argv[1:] == ["parent"]:
        subprocess.run([sys.executable, "main.py", "child"])
        sys.exit(3)
    if sys.argv[1:] == ["child"]:
        fill(X, 64, BLOCK=32), fill(X, 64, BLOCK=32), fill(X, 64, BLOCK=64)
        os.kill(os.getpid(), 9)
"""
WAITS = """
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
print(flush=True)
print(signal.sigwait([signal.SIGUSR1]).name, flush=True)
signal.pause()
"""


@pytest.fixture
def family(site, shared_folder):
    with FileLock(shared_folder / "family.lock"):
        if not (shared_folder / "family").exists():
            App(shared_folder / "family", site).program(FAMILY).run("ship")
    return App(shared_folder / "family", site)


def test_a_killed_child_is_counted_with_its_parent_whose_status_is_kept(family, tmp_path):
    flags = "--stats", "--stats-json", (path := tmp_path / "stats.json")
    program = sys.executable, "main.py", "parent"
    done = family.run("run", "app.kbundle", *flags, "--", *program, gpus=[double.H100], status=3)
    report = json.loads(path.read_text())
    assert report["jits"] == {"toy": report["total"]}
    assert [report["total"][name] for name in ("hits", "inexact", "misses")] == [2, 1, 1]
    assert 0 < report["total"]["serving_seconds"] < report["seconds"]
    assert done.stderr.splitlines()[-1].split()[:5] == ["Toy", "2", "1", "1", "0"]
    assert not done.stdout


def test_signals_reach_the_program_and_its_death_by_one_is_passed_on(family):
    words = "run", "app.kbundle", "--stats", "--", sys.executable, "-c", WAITS
    with family.spawn(*words, env={"PYTHONPATH": os.pathsep.join(family.path)}) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGUSR1)
        assert process.stdout.readline() == "SIGUSR1\n"
        process.terminate()
        assert "Hits" in process.communicate()[1]
    assert process.returncode == -signal.SIGTERM


def test_a_program_that_is_not_found_fails_as_it_does_without_the_flag(family):
    done = family.run("run", "app.kbundle", "--stats", "--", "no-such-program", status=127)
    assert "Cannot start 'no-such-program'" in done.stderr


@pytest.mark.parametrize("name", ["app.kbundle", "main.py/stats.json", "pipe", "-", "."])
def test_a_path_that_would_lose_something_is_refused_before_the_program_runs(
    family, tmp_path, name
):
    shutil.copytree(family.folder, app := tmp_path / "app")
    os.mkfifo(app / "pipe")
    words = "run", "app.kbundle", "--stats-json", name, "--", "touch", "ran"
    with Project(app).spawn(*words, env={"PYTHONPATH": os.pathsep.join(family.path)}) as process:
        assert name in process.communicate()[1]
    assert process.returncode in (1, 2)
    assert (app / "app.kbundle").read_bytes() == (family / "app.kbundle").read_bytes()
    assert (app / "pipe").is_fifo()
    assert not (app / "ran").exists()


def test_the_figures_of_an_earlier_run_are_replaced(family, tmp_path):
    words = "run", "app.kbundle", "--stats-json", (path := tmp_path / "stats.json"), "--"
    family.run(*words, "true")
    family.run(*words, "false", status=1)
    assert json.loads(path.read_text())["status"] == 1
