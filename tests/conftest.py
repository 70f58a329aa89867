import os
import shutil
import subprocess
import sys

import pytest
from filelock import FileLock

from tests.double import fixture
from tests.project import RECIPES, Project


def pytest_collection_modifyitems(config, items):
    """A process has one libcuda, so the real driver and the double cannot share a run."""
    if config.option.markexpr != "gpu":
        reason = "runs only under `pytest -m gpu`"
    elif not _has_gpu():
        reason = "needs an NVIDIA GPU"
    else:
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason=reason))


def _has_gpu():
    probe = [sys.executable, "-c", "from kbundle.runtime.devices import driver; driver.gpus()"]
    return subprocess.run(probe, capture_output=True).returncode == 0


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """One folder for all the xdist workers of a run."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session", autouse=True)
def _own_environment(shared_folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KBUNDLE_CACHE", str(shared_folder / "cache"))
        patch.delenv("KBUNDLE_MISS_LOG", raising=False)
        yield


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    """A cache of this test's own, for tests that count compiles."""
    monkeypatch.setenv("KBUNDLE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


_double = fixture.double


@pytest.fixture
def double(_double):
    """The driver double, with one H100, and kbundle knowing nothing of any earlier driver."""
    from kbundle.runtime.devices import driver

    driver.forget()
    yield _double
    driver.forget()


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


@pytest.fixture(scope="session")
def llm_build(shared_folder):
    """The all-candidates bundle of a copy of recipes/llm."""
    folder = shared_folder / "llm"
    with FileLock(shared_folder / "llm.lock"):
        if not folder.exists():
            ignored = shutil.ignore_patterns("kbundle-out", "*.kbundle", "__pycache__")
            shutil.copytree(RECIPES / "llm", folder, ignore=ignored)
            Project(folder).json("build")
    return folder / "kbundle-out" / "llm.all.kbundle"
