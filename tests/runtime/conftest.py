import sys

import pytest

import kbundle
from tests.runtime import probes


@pytest.fixture(scope="session")
def folder(shared_folder):
    return probes.shipped(shared_folder)


@pytest.fixture(scope="session")
def pruned(folder):
    return folder / "probes.kbundle"


@pytest.fixture(scope="session")
def everything(folder):
    return folder / "kbundle-out" / "probes.all.kbundle"


@pytest.fixture
def kernels(pruned, double):
    return kbundle.load(pruned)


@pytest.fixture
def eager_switching():
    """Makes threads take turns as often as Python can."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)
