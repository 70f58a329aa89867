"""Clusters, tensor maps and dependent launch. On the double, Python plays the kernels."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest

import kbundle
from kbundle.runtime.devices import driver
from kbundle.runtime.devices.tensor_maps import TensorMap
from tests.runtime.probes import built_for, new_stream

FLOAT32 = 7


@pytest.fixture(scope="module")
def bundle_for(tmp_path_factory):
    recipe = Path(__file__).parent / "hopper"
    return cache(lambda sm: built_for(sm, recipe, tmp_path_factory.mktemp("hopper")))


@pytest.fixture
def hopper(bundle_for, double):
    return kbundle.load(bundle_for(90))


@pytest.fixture
def kernels(bundle_for, any_driver):
    if (sm := driver.gpu().profile.sm) < 90:
        pytest.skip("needs capability 9.0")
    if double := any_driver:
        double.on_launch = lambda launch: play(double, launch)
    return kbundle.load(bundle_for(sm))


def play(double, launch):
    out = launch.integer(-1)
    if launch.function == "chained":
        double.write(out, 2 * np.frombuffer(double.read(out, 4), "float32") + 1)
    elif launch.function == "fetch":
        double.write(out, double.read(int.from_bytes(launch.arguments[0][:8], "little"), 128))
    else:
        blocks, before = launch.grid[0], np.frombuffer(double.read(out, 4), "int32")[0]
        counted = launch.function == "counted"
        seen = (2 * blocks, 2, 128) if counted else (blocks, launch.cluster[0], launch.block[0])
        double.write(out, np.array([before + seen[0], *seen[1:]], "int32"))


def zeros():
    return kbundle.to_device(np.zeros(3, "int32"))


def test_the_grid_of_a_block_size_kernel_counts_clusters(kernels):
    out = zeros()
    for grid in (3, 4):
        kernels["counted"](out, grid=grid)
    assert out.to_numpy().tolist() == [14, 2, 128]


@pytest.mark.parametrize("size", [1, 2, 4])
def test_the_recipe_sizes_clusters_that_the_code_does_not(kernels, size):
    kernels["unsized"].specialize(SIZE=size)(out := zeros(), grid=8)
    assert out.to_numpy().tolist() == [8, size, 64]


def test_a_graph_updates_cluster_nodes(kernels):
    first, second = zeros(), zeros()
    counted = kernels["counted"].prepare(first, grid=3)
    capped = kernels["capped"].specialize(SIZE=2).prepare(second, grid=4)
    graph = kbundle.graph([counted, capped])
    graph()
    counted.update(out=second)
    capped.update(out=first)
    graph()
    assert (first.to_numpy().tolist(), second.to_numpy().tolist()) == ([10, 2, 64], [10, 2, 128])


def test_dependent_launches_see_each_others_results(kernels):
    x, stream = kbundle.to_device(np.zeros(1, "float32")), new_stream()
    for _ in range(20):
        kernels["chained"](x, stream=stream)
    assert x.to_numpy().tolist() == [2**20 - 1]


def test_a_tensor_map_reaches_the_kernel(kernels):
    x, out = kbundle.to_device(np.arange(64, dtype="float32")), kbundle.empty(32)
    described = TensorMap(x[16:].address, FLOAT32, 4, [48], [], [32], [1], 0, False)
    kernels["fetch"](driver.gpu().encode(described), out)
    assert out.to_numpy().tolist() == list(range(16, 48))


def test_the_driver_is_told_no_sizes_that_a_block_size_kernel_has(hopper, double):
    hopper["counted"](None, grid=3)
    [launch] = double.launches
    assert (launch.grid, launch.block, launch.cluster) == ((3, 1, 1), (1, 1, 1), None)


@pytest.mark.parametrize(
    ("name", "params", "grid", "cause"),
    [
        ("unclustered", {}, 4, "the recipe gives no `cluster`"),
        ("capped", {"SIZE": 4}, 4, "4 blocks a cluster exceed its launch bound of 2"),
        ("counted", {}, 2**30, r"a grid of \(2147483648, 1, 1\) exceeds"),
        ("cooperating", {}, 1057, "at most 2112 of its blocks can cooperate, not 2114"),
    ],
)
def test_a_dry_run_refuses_clusters_that_the_code_cannot_have(hopper, name, params, grid, cause):
    with kbundle.dry_run("h100"), pytest.raises(kbundle.KernelMissingError, match=cause):
        hopper[name].specialize(**params)(None, grid=grid)
