import numpy as np
import pytest

import kbundle
from tests.double import A100, L4


def test_the_caller_gives_the_geometry_that_the_recipe_leaves_out(kernels, double):
    shapes = [(2, 32, None), ([2, 3], (8, 4, 2), 64), (np.int64(2), 64, 0), ((2, 3, 4), 32, None)]
    for grid, block, shared in shapes * 2:
        kernels["bare"](0, grid=grid, block=block, shared=shared)
    assert [(launch.grid, launch.block, launch.shared) for launch in double.launches] == [
        ((2, 1, 1), (32, 1, 1), 0),
        ((2, 3, 1), (8, 4, 2), 64),
        ((2, 1, 1), (64, 1, 1), 0),
        ((2, 3, 4), (32, 1, 1), 0),
    ] * 2
    with pytest.raises(kbundle.ArgumentError, match="Pass grid=, block= with the call"):
        kernels["bare"](0)


def test_a_keyword_overrides_the_recipe_for_that_call_alone(kernels, double):
    for grid in (None, 7, None):
        kernels["dependent"](3, grid=grid)
    assert [launch.grid[0] for launch in double.launches] == [3, 7, 3]


def test_a_grid_that_changed_in_place_is_read_again(kernels, double):
    class Count:
        value = 1

        def __index__(self):
            return self.value

    count = Count()
    for count.value in (1, 2):
        kernels["bare"](0, grid=count, block=(count, 1))
    assert [(launch.grid[0], launch.block[0]) for launch in double.launches] == [(1, 1), (2, 2)]


@pytest.mark.parametrize("grid", [2.0, (2.0,), -1, (), (1, 1, 1, 1), "2"])
def test_a_malformed_grid_is_refused_even_after_an_equal_good_one(kernels, grid):
    for good in (2, (2,)):
        kernels["bare"](0, grid=good, block=1)
    with pytest.raises(kbundle.ArgumentError, match=r"^grid"):
        kernels["bare"](0, grid=grid, block=1)


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ({"block": 2048}, "outside 1 to 1024 threads"),
        ({"block": 0}, "outside 1 to 1024 threads"),
        ({"block": (1, 1, 65)}, "outside 1 to 1024 threads"),
        ({"grid": (1, 65536)}, "a grid of .* exceeds"),
        ({"shared": 228 * 1024}, "233472 bytes of shared memory and there are 232448"),
    ],
)
def test_what_the_driver_would_refuse_never_reaches_it(kernels, double, shape, cause):
    with pytest.raises(kbundle.KernelMissingError, match=cause):
        kernels["bare"](0, **{"grid": 1, "block": 1, **shape})
    assert double.calls["cuLaunchKernelEx"] == 0


def test_a_block_beyond_the_launch_bound_is_refused(kernels):
    with pytest.raises(kbundle.KernelMissingError, match="exceed its launch bound of 32"):
        kernels["row"].specialize(THREADS=32)(kbundle.empty((1, 8)), block=64)


def test_an_empty_grid_is_skipped_but_still_checked_and_recorded(kernels, double):
    x = kbundle.empty(0)
    with kbundle.record() as launched:
        kernels["scale"](x, 1.0, 0)
        kernels["scale"](x, 1.0, 0)
        kernels["scale"].prepare(x, 1.0, 0)()
    with pytest.raises(kbundle.ArgumentError, match="'factor'"):
        kernels["scale"](x, 1e39, 0)
    assert launched.hashes == {kernels["scale"].resolve(x, 1.0, 0).hash}
    assert double.calls["cuLaunchKernelEx"] == 0


def test_shared_memory_above_48_kb_is_opted_in_to(kernels, double):
    sizes = [48 * 1024, 48 * 1024 + 4, 227 * 1024, 64 * 1024]
    for size in sizes:
        kernels["reverse"](None, size // 4)
        assert (double.calls["cuFuncSetAttribute"] > 0) == (size > 48 * 1024)
    assert [launch.shared for launch in double.launches] == sizes


def test_clusters_reach_the_driver_up_to_the_non_portable_size(kernels, double):
    kernels["clustered"](32)
    kernels["clustered"].specialize(SIZE=16)(32)
    assert [launch.cluster for launch in double.launches] == [(2, 1, 1), (16, 1, 1)]
    with pytest.raises(kbundle.KernelMissingError, match="do not divide a grid"):
        kernels["clustered"](3)


def test_clusters_are_refused_before_capability_9(kernels, double):
    double.reset([A100])
    with pytest.raises(kbundle.KernelMissingError, match=r"clusters need capability 9\.0"):
        kernels["clustered"](2)


def test_a_cooperative_grid_is_held_to_what_the_device_can_run_at_once(kernels, double):
    kernels["cooperative"](132 * 32)
    assert [launch.cooperative for launch in double.launches] == [True]
    with pytest.raises(kbundle.KernelMissingError, match="at most 4224 of its blocks"):
        kernels["cooperative"](132 * 32 + 1)


def test_a_cooperative_grid_is_held_to_its_capabilitys_blocks_an_sm(kernels):
    with kbundle.dry_run("a10"):
        kernels["cooperative"](1152, block=64)
        with pytest.raises(kbundle.KernelMissingError, match="at most 1152 of its blocks"):
            kernels["cooperative"](1728, block=64)


def test_dependent_launch_is_asked_for_where_it_exists(kernels, double):
    kernels["dependent"](1)
    kernels["bare"](1, grid=1, block=1)
    assert [launch.dependent for launch in double.launches] == [True, False]


def test_dependent_launch_becomes_plain_ordering_before_capability_9(kernels, double):
    double.reset([L4])
    kernels["dependent"](1)
    assert [launch.dependent for launch in double.launches] == [False]
