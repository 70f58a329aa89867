"""What the double can only assume, checked by results. Each test also runs on the double, with
Python playing the kernels, so that the tests themselves are known to be right."""

import ctypes

import numpy as np
import pytest

import kbundle
from kbundle.runtime.devices import driver
from tests.runtime.probes import RECIPE, built_for, capture, new_stream, on_threads


@pytest.fixture
def kernels(request, any_driver):
    if double := any_driver:
        double.on_launch = lambda launch: play(double, launch)
    return kbundle.load(request.getfixturevalue("everything" if double else "built_for_this_gpu"))


@pytest.fixture(scope="module")
def built_for_this_gpu(tmp_path_factory):
    return built_for(driver.gpu().profile.sm, RECIPE, tmp_path_factory.mktemp("probes"))


def play(double, launch):
    def memory(address, count=1, kind=ctypes.c_float):
        return np.ctypeslib.as_array((kind * count).from_address(address))

    if "scale" in launch.function:
        factor = np.frombuffer(launch.arguments[1], "float32")
        memory(launch.integer(0), launch.integer(2))[:] *= factor
    elif launch.function == "reverse":
        x = memory(launch.integer(0), launch.integer(1))
        x[:] = x[::-1].copy()
    elif launch.function == "amplify":
        memory(launch.integer(0))[:] *= memory(double.global_address(launch, "gain"))
    elif "bump" in launch.function:
        memory(double.global_address(launch, "counter"), kind=ctypes.c_int)[:] += 1
    elif launch.function == "copy":
        double.write(launch.integer(1), double.read(launch.integer(0), 4))
    elif launch.function == "gauge":
        double.write(launch.integer(0), double.read(double.global_address(launch, "level"), 4))
    elif "peek" in launch.function:
        double.write(launch.integer(0), double.read(double.global_address(launch, "counter"), 4))


def ones(count):
    return kbundle.to_device(np.ones(count, "float32"))


def test_a_graph_follows_updates_of_scalars_and_pointers(kernels):
    x, y = ones(1000), ones(1000)
    first, second = (kernels["scale"].prepare(x, factor, 1000) for factor in (2, 3))
    graph = kbundle.graph([first, kernels["cooperative"].prepare(2), second])
    graph()
    first.update(factor=5)
    second.update(x=y)
    graph()
    assert (set(x.to_numpy()), set(y.to_numpy())) == ({30}, {3})


def test_eviction_right_after_a_launch_loses_no_work(kernels):
    x, stream = ones(1 << 20), new_stream()
    for _ in range(10):
        kernels["scale"](x, 2, x.size, stream=stream)
        assert kernels.clear() == 1
    assert (x.to_numpy() == 1024).all()
    assert (kernels.stats.loads, kernels.stats.resident_bytes) == (10, 0)


def test_set_global_reaches_kernels_now_and_after_a_reload(kernels):
    x, stream = ones(1), new_stream()
    kernels["amplify"](x, stream=stream)
    kernels.set_global("gain", 3)
    kernels["amplify"](x, stream=stream)
    kernels.clear()
    kernels["amplify"](x, stream=stream)
    assert x.to_numpy().tolist() == [9]


def test_one_kernel_reads_the_variable_that_another_wrote(kernels):
    out = kbundle.empty(1, "int32")
    kernels.set_global("counter", 40)
    for _ in range(2):
        kernels["bump"]()
        kernels.clear()
    kernels["peek"](out)
    assert out.to_numpy().tolist() == kernels.get_global("counter", "int32").tolist() == [42]


def test_a_kernel_can_use_all_the_shared_memory_that_a_block_may_have(kernels):
    data = np.arange(driver.gpu().profile.max_shared // 4, dtype="float32")
    kernels["reverse"](x := kbundle.to_device(data), data.size)
    assert (x.to_numpy() == data[::-1]).all()


def test_new_threads_launch_with_no_context_of_their_own(kernels):
    arrays = [ones(64) for _ in range(4)]
    kernels["scale"](arrays[0], 1, 64)
    on_threads(lambda index: kernels["scale"](arrays[index], index, 64), 4)
    assert [set(x.to_numpy()) for x in arrays] == [{0}, {1}, {2}, {3}]


@pytest.mark.parametrize("blocking", [False, True])
def test_a_cold_kernel_and_a_graph_join_a_foreign_capture(kernels, blocking):
    x, stream = ones(1), new_stream(blocking=blocking)
    graph = kbundle.graph([kernels["scale"].prepare(x, 2, 1)])
    kernels.set_global("gain", 3)
    with capture(stream) as replay:
        kernels["amplify"](x, stream=stream)
        graph(stream=stream)
    kernels.clear()
    replay()
    replay()
    assert x.to_numpy().tolist() == [36]


def test_a_graph_updates_a_cooperative_node(kernels):
    x, y = ones(1), ones(1)
    graph = kbundle.graph([launch := kernels["together"].prepare(x, 2, 1)])
    graph()
    launch.update(x=y, factor=3)
    graph()
    assert (x.to_numpy().tolist(), y.to_numpy().tolist()) == ([2], [3])


def test_a_managed_variable_is_set_and_read(kernels):
    kernels.set_global("level", 7)
    kernels["gauge"](out := kbundle.empty(1, "int32"))
    assert out.to_numpy().tolist() == kernels.get_global("level", "int32").tolist() == [7]


def test_workspaces_serve_repeated_calls_and_a_foreign_graph(kernels):
    @kernels["scale"].operation
    def through_workspace(scale, x, factor, n, *, stream):
        kernels["copy"](x, workspace := kbundle.empty(n), stream=stream)
        scale(workspace, factor, n, stream=stream)
        kernels["copy"](workspace, x, stream=stream)

    x, stream = ones(1), new_stream()
    for _ in range(3):
        through_workspace(x, 2, 1, stream=stream)
    with capture(stream) as replay:
        through_workspace(x, 3, 1, stream=stream)
    replay()
    through_workspace(x, 5, 1, stream=stream)
    replay()
    assert x.to_numpy().tolist() == [8 * 3 * 5 * 3]
