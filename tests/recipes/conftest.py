"""Runs each test twice: on a GPU, and on the driver double with the host playing the kernels."""

import functools
from pathlib import Path

import numpy as np
import pytest

import kbundle
from tests.host.player import Player

RECIPES = Path(__file__).parents[2] / "recipes"

# In elements. A multiple of 256, so that an array is as aligned as an allocation.
GUARD = 256

player = functools.cache(Player)


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def host(request):
    """The driver double, or None on a GPU."""
    return request.getfixturevalue("double") if request.param == "host" else None


@pytest.fixture
def quickstart(host):
    if host:
        host.on_launch = player(RECIPES / "quickstart")
    return kbundle.jit(RECIPES / "quickstart")


@pytest.fixture
def llm(host, llm_build):
    if host:
        host.on_launch = player(RECIPES / "llm", llm_build)
    return kbundle.load(llm_build)


@pytest.fixture
def upload(host):
    """`to_device` between two bands of NaN, which spoil a result if read and must not change."""
    allocations = []

    def upload(array):
        band = np.full(GUARD, np.nan, array.dtype)
        allocations.append(kbundle.to_device(np.concatenate([band, array.ravel(), band])))
        return allocations[-1][GUARD : GUARD + array.size].reshape(array.shape)

    yield upload
    for allocation in allocations:
        values = allocation.to_numpy()
        assert np.isnan(values[:GUARD]).all(), "a kernel wrote before an array"
        assert np.isnan(values[-GUARD:]).all(), "a kernel wrote past an array"


@pytest.fixture
def normal(dtype):
    """Makes seeded random NumPy arrays of the test's `dtype`."""
    rng = np.random.default_rng(0)
    return lambda *shape, scale=1: (rng.standard_normal(shape) * scale).astype(dtype)
