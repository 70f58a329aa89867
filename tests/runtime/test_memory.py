"""Nothing is freed or reused while the GPU may use it, and nothing grows without bound."""

import weakref
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from cuda.bindings import driver as cu

import kbundle
from kbundle.bundle.reader import Bundle
from kbundle.model.bounded import CAPACITY
from kbundle.runtime.devices.driver.pool import STREAMS
from tests.double import H100
from tests.runtime.probes import Interface, capture, new_stream, ok

MIB = 1 << 20


@pytest.fixture
def staged(kernels):
    """An operation with a workspace of n floats. `on` sends its launch to another stream."""

    @kernels["scale"].specialize(T="float").operation
    def staged(scale, x, factor, n, *, stream=None, on=None, then=lambda workspace: None):
        workspace = kbundle.empty(n)
        scale(workspace[n // 2 :], factor, n, stream=on or stream)
        return then(workspace)

    return lambda n=64, **keywords: staged(None, 1.0, n, **keywords)


@pytest.fixture
def scratchy(everything, double, monkeypatch):
    """`gauge`, as if its one parameter were 384 bytes of scratch memory for each block."""
    real = Bundle.variant

    @cache
    def variant(*args):
        found = real(*args)
        scratch = replace(found.function.parameters[0], kind="scratch", scratch=384)
        return replace(found, function=replace(found.function, parameters=(scratch,)))

    monkeypatch.setattr(Bundle, "variant", variant)
    return kbundle.load(everything)["gauge"]


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize("keyword", ["stream", "on"])
def test_a_workspace_lives_as_long_as_a_foreign_graph(kernels, staged, double, keyword, blocking):
    where = {keyword: (stream := new_stream(blocking=blocking))}
    staged(**where)
    with capture(stream) as graph:
        staged(**where)
    kernels.clear()
    graph()
    staged(**where)
    assert double.launches[1].integer(0) != double.launches[2].integer(0)
    graph.destroy()
    kernels.clear()
    assert double.allocated == 0


def test_a_workspace_that_only_another_library_uses_lives_as_long(kernels, double):
    @kernels["scale"].operation
    def foreign(scale, x, factor, n, *, stream):
        workspace = kbundle.empty(n)
        ok(cu.cuMemsetD8Async(workspace.address, 0, n, stream))

    with capture(stream := new_stream()) as graph:
        foreign(kbundle.empty(0), 1.0, 64, stream=stream)
    graph()
    assert double.allocated == 256


def test_an_argument_lives_as_long_as_a_foreign_graph(kernels, double):
    with capture(stream := new_stream()) as graph:
        kernels["scale"](kbundle.empty(64), 1.0, 64, stream=stream)
        kernels["scale"].prepare(kbundle.empty(64)[1:], 1.0, 63, stream=stream)()
    graph()
    assert (len(double.launches), double.allocated) == (2, 512)


def test_graphs_that_come_and_go_leave_nothing_behind(staged, double):
    stream = new_stream()
    for _ in range(20):
        with capture(stream) as graph:
            staged(stream=stream)
        graph.destroy()
    assert double.allocated == 256


@pytest.mark.parametrize("default", [False, True])
def test_repeated_calls_neither_allocate_nor_free_nor_wait(staged, double, default):
    stream = None if default else new_stream()
    staged(stream=stream)
    before = double.calls
    for _ in range(10):
        staged(stream=stream)
    made = double.calls - before
    assert not [name for name in made if "Mem" in name or "Synchronize" in name]
    assert double.waits == [(stream or 0, stream or 0)] * 10


def test_workspaces_in_use_together_are_distinct(staged, double):
    for _ in range(2):
        staged(then=lambda _: staged())
    first, second, third, fourth = (launch.integer(0) for launch in double.launches)
    assert first != second
    assert {third, fourth} == {first, second}


def test_a_returned_array_is_neither_reused_nor_much_too_large(staged, double):
    staged(MIB)
    before = double.allocated
    results = [staged(then=lambda workspace: workspace) for _ in range(3)]
    assert len({result.address for result in results}) == 3
    assert double.allocated - before == 3 * 256
    del results
    assert double.allocated == before


@pytest.mark.parametrize("way", ["stream", "interface", "prepared"])
def test_a_workspace_that_leaves_its_stream_is_waited_for_and_not_reused(
    kernels, staged, double, way
):
    staged()
    idle = double.allocated
    leaving = {
        "stream": {"on": new_stream()},
        "interface": {"then": lambda workspace: bool(Interface(workspace))},
        "prepared": {"then": lambda workspace: bool(kernels["scale"].prepare(workspace, 1.0, 64))},
    }
    staged(**leaving[way])
    assert (double.calls["cuEventSynchronize"], idle - double.allocated) == (1, 256)


def test_an_upload_does_not_overwrite_a_workspace_in_flight(staged, double):
    staged(then=lambda _: staged())
    upload = staged(then=lambda _: kbundle.to_device(np.zeros(64, "float32")))
    assert upload[32:].address not in {launch.integer(0) for launch in double.launches}


def test_workspaces_of_many_sizes_are_bounded_by_the_largest(staged, double):
    for n in [*range(1, 256 * 1024, 131), *range(256 * 1024, 0, -1009)]:
        staged(n)
    assert double.allocated <= 3 * MIB
    assert double.calls["cuMemAlloc"] < 100


def test_only_recent_streams_keep_workspaces(staged, double):
    for _ in range(3 * STREAMS):
        staged(stream=new_stream())
    assert double.allocated // 256 == STREAMS


def test_idle_workspaces_and_headroom_give_way_when_memory_is_short(staged, double):
    double.reset([replace(H100, memory=17 * MIB - 512)])
    staged(MIB)
    staged(17 * MIB // 4 - 256)
    assert len(double.launches) == 2


def test_scratch_for_many_shapes_is_bounded_by_the_largest(scratchy, double):
    for blocks in range(1, 4001):
        scratchy(grid=blocks)
    assert 4000 * 384 <= double.allocated <= 2 * 4000 * 384


def test_outgrown_scratch_lives_as_long_as_a_foreign_graph(scratchy, double):
    with capture(stream := new_stream()) as graph:
        scratchy(grid=1, stream=stream)
    scratchy(grid=10, stream=stream)
    graph()
    assert double.allocated == 11 * 384
    graph.destroy()
    scratchy(grid=100, stream=stream)
    assert double.allocated == 100 * 384


def test_a_kernel_forgets_some_of_endless_specializations(kernels):
    first = weakref.ref(kernels["scale"].specialize(THREADS=0))
    for threads in range(1, CAPACITY + 1):
        kernels["scale"].specialize(THREADS=threads)
    assert first() is None
