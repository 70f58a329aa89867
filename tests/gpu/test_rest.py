"""With no GPU: neither a failed first stage, a crash nor a hang stops the second stage."""

import os
import subprocess
import sys

from tests.gpu import progress, rest
from tests.project import ROOT

TESTS = """
    import os, time
    import pytest

    pytestmark = pytest.mark.gpu

    def test_crashes(): os._exit(0)
    def test_fails(): assert False
    def test_hangs(): time.sleep(600)
    def test_passes(): pass
"""
SETTINGS = "[pytest]\nmarkers = gpu"


def run_suite(project, monkeypatch, tests):
    project.write({"test_it.py": tests, "pytest.ini": SETTINGS})
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    passed = rest.run_suite(".", log := project / "suite.jsonl", limit=3)
    return passed, [*progress.outcomes(log).values()]


def test_the_tests_after_a_crash_or_a_hang_still_run(project, monkeypatch):
    outcomes = ["crashed", "failed", "hung", "passed"]
    assert run_suite(project, monkeypatch, TESTS) == (False, outcomes)


def test_a_suite_passes_until_one_of_its_files_cannot_be_imported(project, monkeypatch):
    passing = "import pytest\n@pytest.mark.gpu\ndef test_passes(): pass"
    assert run_suite(project, monkeypatch, passing) == (True, ["passed"])
    project.write({"test_broken.py": "1 / 0"})
    assert run_suite(project, monkeypatch, passing) == (False, ["passed"])


def test_the_second_stage_runs_after_the_first_has_failed(tmp_path):
    """With no packages, the first stage fails and the second skips all its tests."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    done = subprocess.run(
        [tmp_path / "bare/bin/python", "-m", "tests.gpu", tmp_path],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert done.stdout.index("lacks torch") < done.stdout.index("SKIPPED every test")
