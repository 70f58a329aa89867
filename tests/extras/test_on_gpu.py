"""The Triton and cuTile examples, by their results. On the double, NumPy plays the kernels."""

import numpy as np
import pytest

import kbundle
from kbundle.runtime.devices import driver
from tests.project import RECIPES
from tests.runtime.probes import built_for


def floats(double, address, count):
    return np.frombuffer(double.read(address, 4 * count), "float32")


def softmax(x):
    weights = np.exp(x - x.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


def test_a_triton_kernel_computes_its_result(any_driver, tmp_path):
    def play(launch):
        rows, cols = launch.grid[0], launch.integer(2)
        x = floats(any_driver, launch.integer(0), rows * cols).reshape(rows, cols)
        any_driver.write(launch.integer(1), softmax(x))

    if any_driver:
        any_driver.on_launch = play
    kernels = kbundle.load(built_for(driver.gpu().profile.sm, RECIPES / "triton", tmp_path))
    x = np.random.default_rng(0).normal(size=(7, 1000)).astype("float32")
    kernels["softmax"](kbundle.to_device(x), y := kbundle.empty(x.shape), 1000)
    np.testing.assert_allclose(y.to_numpy(), softmax(x), rtol=1e-4)


@pytest.mark.needs("cuda.tile")
def test_a_cutile_kernel_computes_its_result(any_driver, tmp_path):
    def play(launch):
        a = np.frombuffer(launch.arguments[0], "float32")
        x, y = (floats(any_driver, launch.integer(i), launch.integer(i + 1)) for i in (1, 4))
        any_driver.write(launch.integer(4), a * x + y)

    if (sm := driver.gpu().profile.sm) < 80:
        pytest.skip("cuTile needs capability 8.0")
    if any_driver:
        any_driver.on_launch = play
    kernels = kbundle.load(built_for(sm, RECIPES / "cutile", tmp_path))
    x = np.arange(5000, dtype="float32")
    kernels["axpy"](3.0, kbundle.to_device(x), y := kbundle.to_device(np.ones_like(x)))
    assert (y.to_numpy() == 3 * x + 1).all()
