"""Prepared launches, graphs, and other libraries' stream captures."""

import struct

import pytest
from cuda.bindings import driver as cu

import kbundle
from tests.double import FAULT
from tests.runtime.probes import Interface, capture, new_stream, on_threads


def factors(double):
    return [struct.unpack("<f", launch.arguments[1])[0] for launch in double.launches]


def test_prepare_submits_nothing_and_each_launch_owns_its_arguments(kernels, double):
    x, stream = kbundle.empty(8), new_stream()
    one = kernels["scale"].prepare(x, 1.0, 8, stream=stream)
    two = kernels["scale"].prepare(x, 2.0, 8)
    assert double.launches == []
    kernels["scale"](x, 3.0, 8)
    for launch in (two, one, two):
        launch()
    assert factors(double) == [3, 2, 1, 2]
    assert [launch.stream for launch in double.launches] == [0, 0, stream, 0]


def test_a_prepared_launch_keeps_its_arrays_alive_and_no_longer(kernels, double):
    launch = kernels["scale"].prepare(Interface(kbundle.empty(8)), 1.0, 8)
    assert double.allocated == 32
    launch.update(x=kbundle.empty(8))
    assert double.allocated == 32
    del launch
    assert double.allocated == 0


def test_launches_are_prepared_on_some_threads_and_submitted_on_others(kernels, double):
    x = kbundle.empty(8)
    launches = on_threads(lambda index: kernels["scale"].prepare(x, index, 8), 4)
    on_threads(lambda index: launches[index](), 4)
    assert sorted(factors(double)) == [0, 1, 2, 3]


def test_update_changes_scalars_and_pointers(kernels, double):
    x, y = kbundle.empty(1000), kbundle.empty(1000)
    launch = kernels["scale"].prepare(x, 1.0, 1000)
    launch.update(factor=2)
    launch()
    launch.update(x=y, n=900)
    launch()
    assert [b"".join(launch.arguments) for launch in double.launches] == [
        struct.pack("<Qfi", x.address, 2, 1000),
        struct.pack("<Qfi", y.address, 2, 900),
    ]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda: {"x": kbundle.empty(999)}, r"'x' has shape \(999,\)"),
        (lambda: {"x": kbundle.empty(2000)[::2]}, r"'x' has .* strides \(2,\)"),
        (lambda: {"x": kbundle.empty(1000, "int32")}, "'x' holds int32"),
        (lambda: {"x": kbundle.meta(1000)}, "'x' is a placeholder"),
        (lambda: {"n": 64}, r"would need scale\(T=float, THREADS=64\)"),
        (lambda: {"n": 600}, r"another geometry \(grid \(3, 1, 1\)"),
        (lambda: {"n": 1000.0}, "'n' .* Pass an integer"),
        (lambda: {"m": 1}, "no argument 'm'"),
    ],
)
def test_a_refused_update_changes_nothing(kernels, double, change, cause):
    launch = kernels["scale"].prepare(kbundle.empty(1000), 1.0, 1000)
    launch()
    with pytest.raises(kbundle.ArgumentError, match=cause):
        launch.update(factor=5.0, **change())
    launch()
    assert double.launches[0] == double.launches[1]


def test_an_update_to_a_pointer_that_needs_another_candidate_is_refused(kernels):
    x = kbundle.empty(16)
    launch = kernels["vector"].prepare(x[:4])
    launch.update(x=x[4:8])
    with pytest.raises(kbundle.ArgumentError, match=r"would need vector\(WIDE=false\)"):
        launch.update(x=x[1:5])


def test_an_update_that_no_candidate_could_serve_is_refused(kernels):
    launch = kernels["reverse"].prepare(None, 8)
    with pytest.raises(kbundle.ArgumentError, match="a candidate that the library lacks"):
        launch.update(n=10**6)


def test_a_graph_replays_its_launches_in_order_and_follows_their_updates(kernels, double):
    x, stream = kbundle.empty(8), new_stream()
    launches = [kernels["scale"].prepare(x, factor, 8, stream=stream) for factor in (1, 2)]
    graph = kbundle.graph(launches)
    assert double.launches == []
    graph()
    launches[1].update(factor=5)
    graph(stream=0)
    graph()
    assert factors(double) == [1, 2, 1, 5, 1, 5]
    assert [launch.stream for launch in double.launches] == [stream] * 2 + [0] * 2 + [stream] * 2
    assert all(launch.from_graph for launch in double.launches)
    assert double.calls["cuGraphInstantiateWithFlags"] == 1
    assert double.calls["cuGraphExecKernelNodeSetParams"] == 1


def test_a_graph_keeps_clusters_cooperation_and_shared_memory_and_skips_empty_grids(
    kernels, double
):
    launches = [kernels[name].prepare(4) for name in ("clustered", "cooperative", "dependent")]
    empty = kernels["dependent"].prepare(0)
    kbundle.graph([*launches, empty, kernels["hungry"].prepare()])()
    kbundle.graph([empty])()
    assert [(launch.cluster, launch.cooperative, launch.shared) for launch in double.launches] == [
        ((2, 1, 1), False, 0),
        (None, True, 0),
        (None, False, 0),
        (None, False, 200 * 1024),
    ]


def test_a_graph_keeps_its_arrays_alive_and_frees_all_when_it_goes(kernels, double):
    graph = kbundle.graph([kernels["scale"].prepare(kbundle.empty(8), 1.0, 8)])
    on_threads(lambda _: graph())  # noqa: F821
    assert (double.allocated, len(double.launches)) == (32, 1)
    del graph
    assert double.allocated == 0
    assert (double.calls["cuGraphExecDestroy"], double.calls["cuGraphDestroy"]) == (1, 1)


def test_a_graph_takes_only_a_list_of_launches(kernels):
    for bad in ([], [kernels["bump"]], kernels["bump"].prepare()):
        with pytest.raises(kbundle.ArgumentError, match="Pass a list of launches"):
            kbundle.graph(bad)


@pytest.mark.parametrize("blocking", [False, True])
def test_cold_warm_prepared_and_graphed_launches_all_join_a_foreign_capture(
    kernels, double, blocking
):
    x, stream = kbundle.empty(8), new_stream(blocking=blocking)
    prepared = kernels["scale"].prepare(x, 3.0, 8, stream=stream)
    graph = kbundle.graph([kernels["scale"].prepare(x, 4.0, 8)])
    kernels.set_global("gain", 7)
    with capture(stream) as replay:
        kernels["scale"](x, 1.0, 8, stream=stream)
        kernels["scale"](Interface(kbundle.empty(8)), 2.0, 8, stream=stream)
        prepared()
        graph(stream=stream)
        kernels["amplify"](x, stream=stream)
    assert double.launches == []
    replay()
    *scaled, amplified = double.launches
    assert [struct.unpack("<f", launch.arguments[1])[0] for launch in scaled] == [1, 2, 3, 4]
    assert double.read(double.global_address(amplified, "gain"), 4) == struct.pack("<f", 7)


def test_a_module_in_a_foreign_graph_is_never_unloaded(kernels, double):
    stream = new_stream()
    kernels["amplify"](None, stream=stream)
    kernels["dependent"](1, stream=stream)
    with capture(stream) as replay:
        kernels["amplify"](None, stream=stream)
    assert kernels.clear() == 2
    replay()
    assert double.loaded == [double.launches[-1].cubin]


def test_eviction_leaves_a_blocking_capture_alone_and_unloads_later(kernels, double):
    stream = new_stream(blocking=True)
    kernels["amplify"](None)
    with capture(stream):
        assert kernels.clear() == 1
    assert len(double.loaded) == 1
    assert kernels.clear() == 0
    assert double.loaded == []


def test_a_failed_launch_names_the_candidate_the_gpu_and_the_drivers_error(kernels, double):
    prepared = kernels["amplify"].prepare(None)
    double.on_launch = lambda launch: FAULT
    kernels["amplify"](None)
    message = r"Launching amplify\(OFFSET=0\) on NVIDIA H100.* CUDA_ERROR_ILLEGAL_ADDRESS"
    for launch in (prepared, lambda: kernels["amplify"](None)):
        with pytest.raises(kbundle.DriverError, match=message):
            launch()


def test_a_failed_load_can_be_tried_again(kernels, double):
    for entry in ("cuLibraryLoadData", "cuFuncLoad"):
        double.fail_next(entry, cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY)
        with pytest.raises(kbundle.DriverError, match="OUT_OF_MEMORY"):
            kernels["amplify"](None)
    kernels["amplify"](None)
    assert (len(double.launches), len(double.loaded)) == (1, 1)
