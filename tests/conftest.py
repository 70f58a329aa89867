import os
import shutil
import subprocess
import sys

import pytest
from filelock import FileLock

from kbundle.compiler.cuda.toolkit import find_nvcc
from kbundle.isolation.starting import best_level
from tests.double import fixture
from tests.gpu import missing
from tests.project import RECIPES, ROOT, Project


def on_gpu(config):
    return config.option.markexpr == "gpu"


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*modules): under `-m gpu`, skipped without these")
    if on_gpu(config):
        # kbundle need not be installed there, and child processes run in other folders.
        inherited = os.environ.get("PYTHONPATH")
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), inherited]))


def pytest_pycollect_makemodule(module_path, parent):
    if on_gpu(parent.config):
        return missing.SkippableModule.from_parent(parent, path=module_path)
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("nvcc"):
            item.add_marker(pytest.mark.heavy)
            item.add_marker(pytest.mark.skipif(find_nvcc() is None, reason="needs nvcc"))
        if "llm_build" in item.fixturenames:
            item.add_marker(pytest.mark.heavy)
        # A process has one libcuda, so the real driver and the double cannot share a run.
        if not on_gpu(config) and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="runs only under `pytest -m gpu`"))
        elif on_gpu(config) and (names := missing.needed_by(item)):
            item.add_marker(pytest.mark.skip(reason=missing.reason(names)))


def pytest_sessionstart(session):
    """Skipping every test would look like a pass on hardware."""
    if on_gpu(session.config) and not session.config.option.collectonly:
        probe = [sys.executable, "-c", "from kbundle.runtime.devices import driver; driver.gpus()"]
        if (done := subprocess.run(probe, capture_output=True, text=True)).returncode:
            cause = done.stderr.strip().rpartition("\n")[2]
            pytest.exit(f"`-m gpu` needs an NVIDIA GPU. {cause}", pytest.ExitCode.TESTS_FAILED)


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
        # Where a dry run cannot be isolated, it is refused until it may write anywhere.
        patch.setenv("KBUNDLE_WRITES", "" if best_level() else "/")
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


@pytest.fixture(params=["double", pytest.param("hardware", marks=pytest.mark.gpu)])
def any_driver(request):
    """Runs a test on the double, which this then is, and under `-m gpu` on hardware, with None."""
    return request.getfixturevalue("double") if request.param == "double" else None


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
