"""What the double takes the driver to do. `make test-gpu` holds a real one to the same tests."""

import ctypes
import os
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from cuda.bindings import driver as cu

from kbundle.runtime.devices.driver.callbacks import GraphWatch, pause
from tests.double.calls import (
    GLOBAL,
    KIB,
    MAX_SHARED,
    NON_BLOCKING,
    capability,
    cubin,
    device_attribute,
    error,
    function,
    launch,
    load,
    ok,
    record,
    use_device,
)

ONE = (1, 1, 1)


@pytest.fixture
def library(any_driver):
    use_device()
    yield ok(load(cubin(f"sm_{capability()}")))
    ok(cu.cuCtxSynchronize())


@pytest.fixture
def stream(library):
    return ok(cu.cuStreamCreate(NON_BLOCKING))


def test_new_thread_has_no_context(library):
    with ThreadPoolExecutor() as pool:
        assert error(pool.submit(launch, function(library)).result()) == "INVALID_CONTEXT"


def test_forked_child_of_an_initialised_parent_cannot_use_cuda(library):
    if (child := os.fork()) == 0:
        os._exit(int(cu.cuInit(0)[0]) + int(cu.cuMemAlloc(1)[0]))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status == 2 * int(cu.CUresult.CUDA_ERROR_NOT_INITIALIZED)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("plain", {"grid": (0, 1, 1)}, "INVALID_VALUE"),
        ("plain", {"grid": (1, 65536, 1)}, "INVALID_VALUE"),
        ("plain", {"block": (1, 1, 65)}, "INVALID_VALUE"),
        ("plain", {"block": (32, 33, 1)}, "INVALID_VALUE"),
        ("bounded", {"block": (128, 1, 1)}, "SUCCESS"),
        ("bounded", {"block": (129, 1, 1)}, "INVALID_VALUE"),
        ("hungry", {"block": (1024, 1, 1)}, "LAUNCH_OUT_OF_RESOURCES"),
        ("scale", {}, "INVALID_VALUE"),
        ("plain", {"shared": 48 * KIB}, "SUCCESS"),
        ("plain", {"shared": 48 * KIB + 1}, "INVALID_VALUE"),
        ("tiled", {"shared": 44 * KIB}, "SUCCESS"),
        ("tiled", {"shared": 44 * KIB + 1}, "INVALID_VALUE"),
    ],
)
def test_launch_is_held_to_the_limits_of_kernel_and_device(library, name, options, expected):
    assert error(launch(function(library, name), **options)) == expected


def test_foreign_images_and_unknown_names_are_refused(library):
    assert error(load(b"not a cubin")) == "INVALID_IMAGE"
    assert error(cu.cuLibraryGetKernel(library, b"absent")) == "NOT_FOUND"
    assert error(cu.cuLibraryGetGlobal(library, b"absent")) == "NOT_FOUND"


@pytest.mark.parametrize(
    "call", [cu.cuStreamSynchronize, lambda _: cu.cuCtxSynchronize(), lambda _: cu.cuMemAlloc(1)]
)
def test_waiting_or_allocating_spoils_a_capture(stream, call):
    ok(cu.cuStreamBeginCapture(stream, GLOBAL))
    assert error(call(stream)) == "STREAM_CAPTURE_UNSUPPORTED"
    assert error(cu.cuStreamEndCapture(stream)) == "STREAM_CAPTURE_INVALIDATED"


def test_tensor_map_depends_only_on_its_arguments(library):
    if capability() < 90:
        pytest.skip("tensor maps need capability 9.0")
    base = int(ok(cu.cuMemAlloc(1 << 16)))

    def encode(offset):
        return cu.cuTensorMapEncodeTiled(
            cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
            2,
            base + offset,
            [cu.cuuint64_t(64)] * 2,
            [cu.cuuint64_t(256)],
            [cu.cuuint32_t(8)] * 2,
            [cu.cuuint32_t(1)] * 2,
            cu.CUtensorMapInterleave(0),
            cu.CUtensorMapSwizzle(0),
            cu.CUtensorMapL2promotion(0),
            cu.CUtensorMapFloatOOBfill(0),
        )

    maps = [ok(encode(offset)) for offset in (256, 256, 512)]
    first, again, other = (ctypes.string_at(made.getPtr(), 128) for made in maps)
    assert first == again != other
    assert error(encode(264)) == "INVALID_VALUE"


@pytest.mark.parametrize(
    ("name", "options", "accepted"),
    [
        ("plain", {"grid": (4, 1, 1), "cluster": (2, 1, 1)}, True),
        ("plain", {"grid": (3, 1, 1), "cluster": (2, 1, 1)}, False),
        ("plain", {"grid": (16, 1, 1), "cluster": (16, 1, 1)}, False),
        ("paired", {"grid": (4, 1, 1)}, True),
        ("paired", {"grid": (3, 1, 1)}, False),
        ("paired", {"grid": (4, 1, 1), "cluster": (4, 1, 1)}, False),
        ("exact", {"block": ONE}, True),
        ("exact", {"block": (32, 2, 1)}, False),
        ("counted", {"grid": (3, 1, 1), "block": ONE}, True),
        ("unsized", {"grid": (2, 1, 1)}, False),
        ("unsized", {"grid": (2, 1, 1), "cluster": (2, 1, 1)}, True),
        ("unsized", {"cluster": ONE}, True),
        ("capped", {"grid": (4, 1, 1), "cluster": (2, 1, 1)}, True),
        ("capped", {"grid": (4, 1, 1), "cluster": (4, 1, 1)}, False),
    ],
)
def test_clusters_must_suit_the_grid_and_the_code(library, name, options, accepted):
    if capability() < 90:
        pytest.skip("clusters need capability 9.0")
    assert (error(launch(function(library, name), **options)) == "SUCCESS") == accepted


def test_cooperative_grid_may_fill_the_device_and_no_more(library):
    plain = function(library)
    each = ok(cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(plain, 32, 0))
    assert each == device_attribute("MAX_BLOCKS_PER_MULTIPROCESSOR")
    most = each * device_attribute("MULTIPROCESSOR_COUNT")
    results = [launch(plain, grid=(n, 1, 1), cooperative=1) for n in (most, most + 1)]
    assert list(map(error, results)) == ["SUCCESS", "COOPERATIVE_LAUNCH_TOO_LARGE"]


def test_large_shared_memory_needs_opting_in(library):
    tiled, most = function(library, "tiled"), device_attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    assert error(cu.cuFuncSetAttribute(tiled, MAX_SHARED, most - 4 * KIB + 1)) == "INVALID_VALUE"
    ok(cu.cuFuncSetAttribute(tiled, MAX_SHARED, most - 4 * KIB))
    ok(launch(tiled, shared=most - 4 * KIB))


@pytest.mark.parametrize(
    ("find", "name", "value"),
    [(cu.cuLibraryGetGlobal, b"counter", 7), (cu.cuLibraryGetManaged, b"shared_with_host", 5)],
)
def test_variables_start_with_their_initial_values(library, find, name, value):
    address, size = ok(find(library, name))
    ok(cu.cuMemcpyDtoH(data := bytearray(size), address, size))
    assert data == struct.pack("i", value)


def test_legacy_stream_reports_the_capture_of_a_blocking_one_without_spoiling_it(library):
    ok(cu.cuStreamBeginCapture(blocking := ok(cu.cuStreamCreate(0)), GLOBAL))
    asked = cu.cuStreamIsCapturing(0)
    ok(cu.cuStreamEndCapture(blocking))
    assert error(asked) == "STREAM_CAPTURE_IMPLICIT"


def test_relaxed_thread_may_allocate_look_up_and_wait_beside_a_capture(stream):
    earlier = record(stream)
    ok(cu.cuStreamBeginCapture(stream, GLOBAL))
    relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = ok(cu.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        address = int(ok(cu.cuMemAlloc(512)))
        assert int(ok(cu.cuMemGetAddressRange(address + 300))[0]) == address
        ok(cu.cuEventSynchronize(earlier))
        ok(cu.cuMemFree(address))
    finally:
        cu.cuThreadExchangeStreamCaptureMode(previous)
        ended = cu.cuStreamEndCapture(stream)
    ok(ended)


def test_user_object_lasts_until_a_graph_and_its_executable_have_both_gone(library, stream):
    ok(cu.cuStreamBeginCapture(stream, GLOBAL))
    ok(launch(function(library), stream=stream))
    watch = GraphWatch(int(graph := ok(cu.cuStreamEndCapture(stream))))
    executable = ok(cu.cuGraphInstantiate(graph, 0))
    ok(cu.cuGraphDestroy(graph))
    ok(cu.cuCtxSynchronize())
    assert not watch.gone()
    ok(cu.cuGraphExecDestroy(executable))
    deadline = time.monotonic() + 10
    while not watch.gone():
        assert time.monotonic() < deadline


def test_pause_holds_the_stream_back_and_not_the_host(stream):
    start = record(stream)
    pause(int(stream), 500_000)
    end = record(stream)
    assert error(cu.cuEventQuery(end)) == "NOT_READY"
    ok(cu.cuEventSynchronize(end))
    assert ok(cu.cuEventElapsedTime(start, end)) >= 499
