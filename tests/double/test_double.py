"""What the double adds to a driver: its logs, its violations, its scripts and its clock."""

import ctypes
import os
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cuda.bindings import driver as cu

from tests.double import A10, A100, B200, FAULT, H100, HANG, L4, Gpu, Launch, environment, fixture
from tests.double.calls import (
    GLOBAL,
    KIB,
    MAX_SHARED,
    NON_BLOCKING,
    SCALE_TYPES,
    capture,
    cubin,
    error,
    function,
    kernel,
    launch,
    load,
    ok,
    record,
    use_device,
)

double = fixture.double


@pytest.fixture
def library(double):
    use_device()
    return ok(load(cubin()))


@pytest.fixture
def stream(library):
    return ok(cu.cuStreamCreate(NON_BLOCKING))


def test_nothing_works_before_init_and_init_needs_a_gpu(double):
    double.reset(gpus=[], driver_version=12040)
    assert ok(cu.cuDriverGetVersion()) == 12040
    assert error(cu.cuInit(0)) == "NO_DEVICE"
    assert error(cu.cuDeviceGetCount()) == "NOT_INITIALIZED"
    assert ok(cu.cuGetErrorName(cu.CUresult(100))) == b"CUDA_ERROR_NO_DEVICE"


def test_function_belongs_to_one_context_and_a_kernel_follows_the_stream(double):
    double.reset([H100, H100])
    use_device(0)
    library = ok(load(cubin()))
    first, first_stream = function(library), ok(cu.cuStreamCreate(0))
    use_device(1)
    assert error(launch(first)) == "INVALID_HANDLE"
    assert error(launch(function(library), stream=first_stream)) == "INVALID_HANDLE"
    ok(launch(kernel(library), stream=first_stream))
    ok(launch(kernel(library)))
    assert [made.device for made in double.launches] == [0, 1]


def test_last_release_destroys_what_the_context_held(double, stream):
    ok(cu.cuMemAlloc(8))
    ok(cu.cuDevicePrimaryCtxRelease(0))
    assert error(cu.cuMemAlloc(8)) == "CONTEXT_IS_DESTROYED"
    use_device()
    assert error(cu.cuStreamQuery(stream)) == "INVALID_HANDLE"
    assert double.allocated == 0


def test_launch_is_logged_with_arguments_split_by_the_cubin(double, library, stream):
    geometry = {"grid": (4, 2, 1), "block": (8, 4, 2), "shared": 16, "cluster": (2, 1, 1)}
    arguments = ((256, 1, 0.5), SCALE_TYPES)
    ok(
        launch(
            kernel(library, "scale"), stream=stream, arguments=arguments, dependent=1, **geometry
        )
    )
    assert double.launches == [
        Launch(
            cubin=cubin(),
            library=int(library),
            function="scale",
            stream=int(stream),
            device=0,
            cooperative=False,
            dependent=True,
            arguments=[struct.pack("Q", 256), b"\x01", struct.pack("d", 0.5)],
            from_graph=False,
            **geometry,
        )
    ]


def test_large_shared_memory_needs_the_attribute_on_each_device(double):
    double.reset([A100, L4])
    use_device(0)
    tiled = kernel(ok(load(cubin("sm_80"))), "tiled")
    ok(cu.cuKernelSetAttribute(MAX_SHARED, 159 * KIB, tiled, 0))
    ok(launch(tiled, shared=159 * KIB))
    assert error(cu.cuKernelSetAttribute(MAX_SHARED, 159 * KIB + 1, tiled, 0)) == "INVALID_VALUE"
    use_device(1)
    assert error(launch(tiled, shared=64 * KIB)) == "INVALID_VALUE"
    assert error(launch(tiled, grid=(2, 1, 1), cluster=(2, 1, 1))) == "INVALID_CLUSTER_SIZE"


@pytest.mark.parametrize(
    ("target", "gpu", "runs"),
    [
        ("sm_80", L4, True),
        ("sm_89", A100, False),
        ("sm_80", H100, False),
        ("sm_90a", H100, True),
        ("sm_100a", B200, True),
        ("sm_100a", Gpu("B300", 103, 148, 227 * KIB), False),
        ("sm_100f", Gpu("B300", 103, 148, 227 * KIB), True),
    ],
)
def test_cubin_loads_only_on_a_compatible_gpu(double, target, gpu, runs):
    double.reset([gpu])
    use_device()
    assert error(load(cubin(target))) == ("SUCCESS" if runs else "NO_BINARY_FOR_GPU")
    assert double.loaded == [cubin(target)] * runs


def test_each_library_has_its_own_variables(double, library):
    function(ok(load(cubin())))
    address, size = ok(cu.cuLibraryGetGlobal(library, b"counter"))
    ok(cu.cuMemcpyHtoD(address, struct.pack("i", 9), size))
    assert double.read_global("counter") == [(0, struct.pack("i", 9)), (0, struct.pack("i", 7))]
    ok(launch(function(library)))
    assert double.global_address(double.launches[0], "counter") == int(address)
    ok(cu.cuCtxSynchronize())
    ok(cu.cuLibraryUnload(library))
    assert double.read_global("table") == [(0, struct.pack("2f", 1, 2))]


def test_stale_handles_and_addresses_never_name_new_objects(double, library):
    plain, address = function(library), ok(cu.cuMemAlloc(8))
    ok(cu.cuLibraryUnload(library))
    assert error(launch(plain)) == "INVALID_HANDLE"
    double.reset()
    use_device()
    function(ok(load(cubin())))
    ok(cu.cuMemAlloc(8))
    assert error(launch(plain)) == "INVALID_HANDLE"
    assert error(cu.cuLibraryUnload(library)) == "INVALID_VALUE"
    assert error(cu.cuMemFree(address)) == "INVALID_VALUE"


def test_memory_is_bounds_checked_and_freed_once(double, library):
    address = int(ok(cu.cuMemAlloc(8)))
    assert (address % 256, double.allocated) == (0, 8)
    ok(cu.cuMemsetD32(address, 0x64636261, 2))
    assert double.read(address, 8) == b"abcdabcd"
    assert error(cu.cuMemcpyHtoD(address + 1, bytes(8), 8)) == "INVALID_VALUE"
    assert error(cu.cuMemAlloc(H100.memory)) == "OUT_OF_MEMORY"
    ok(cu.cuMemFree(address))
    assert error(cu.cuMemFree(address)) == "INVALID_VALUE"
    with pytest.raises(ValueError, match="no device allocation"):
        double.read(address, 1)


def test_large_fill_zeroes_exactly_its_range(double, library):
    size = 2**21
    address = int(ok(cu.cuMemAlloc(size + 2)))
    ok(cu.cuMemsetD8(address, 1, size + 2))
    ok(cu.cuMemsetD8(address + 1, 0, size))
    assert double.read(address, size + 2) == b"\x01" + bytes(size) + b"\x01"


def test_unloading_before_waiting_for_a_launch_is_a_violation(double, library, stream):
    ok(launch(function(library), stream=stream))
    ok(cu.cuStreamSynchronize(0))
    ok(cu.cuLibraryUnload(library))
    [violation] = double.take_violations()
    assert "not yet synchronised" in violation


def test_waiting_through_an_event_or_the_legacy_stream_counts(double, library, stream):
    blocking = ok(cu.cuStreamCreate(0))
    ok(launch(function(library), stream=stream))
    ok(cu.cuStreamWaitEvent(blocking, record(stream), 0))
    ok(cu.cuStreamSynchronize(0))
    ok(cu.cuLibraryUnload(library))
    assert double.waits == [(int(blocking), int(stream))]
    assert double.violations == []


def test_captured_launch_runs_only_with_its_graph(double, library, stream):
    graph = capture(stream, function(library))
    assert double.launches == []
    ok(cu.cuGraphLaunch(graph, 0))
    assert [(made.stream, made.from_graph) for made in double.launches] == [(0, True)]


def test_unloading_under_a_capture_or_a_graph_is_a_violation(double, library, stream):
    graph = capture(stream, function(library))
    ok(cu.cuStreamBeginCapture(stream, GLOBAL))
    ok(cu.cuLibraryUnload(library))
    ok(cu.cuStreamEndCapture(stream))
    ok(cu.cuGraphLaunch(graph, stream))
    during_capture, stale_graph = double.take_violations()
    assert "during a stream capture" in during_capture
    assert "was unloaded" in stale_graph


def test_graph_node_keeps_its_arguments_until_updated(double, library):
    value = ctypes.c_uint64(1)
    pointers = (ctypes.c_void_p * 1)(ctypes.addressof(value))
    given = cu.CUDA_KERNEL_NODE_PARAMS()
    given.kern, given.kernelParams = kernel(library, "hungry"), ctypes.addressof(pointers)
    given.gridDimX = given.gridDimY = given.gridDimZ = 1
    given.blockDimX = given.blockDimY = given.blockDimZ = 1
    graph = ok(cu.cuGraphCreate(0))
    node = ok(cu.cuGraphAddKernelNode(graph, [], 0, given))
    executable = ok(cu.cuGraphInstantiate(graph, 0))
    value.value = 2
    ok(cu.cuGraphLaunch(executable, 0))
    ok(cu.cuGraphExecKernelNodeSetParams(executable, node, given))
    ok(cu.cuGraphLaunch(executable, 0))
    assert [made.integer(0) for made in double.launches] == [1, 2]
    ok(cu.cuGraphDestroy(graph))
    assert error(cu.cuGraphExecKernelNodeSetParams(executable, node, given)) == "INVALID_VALUE"


def test_played_kernel_writes_memory_and_advances_the_clock(double, library):
    def play(made):
        double.write(made.integer(0), b"done")
        return 250

    double.on_launch = play
    address, start = int(ok(cu.cuMemAlloc(4))), record()
    ok(launch(function(library, "scale"), arguments=((address, 0, 0), SCALE_TYPES)))
    end = record()
    assert error(cu.cuEventElapsedTime(start, end)) == "NOT_READY"
    ok(cu.cuEventSynchronize(end))
    assert ok(cu.cuEventElapsedTime(start, end)) == 0.25
    assert double.read(address, 4) == b"done"


def test_exception_in_a_played_kernel_is_a_violation(double, library):
    double.on_launch = lambda made: 1 / 0
    ok(launch(function(library)))
    [violation] = double.take_violations()
    assert "ZeroDivisionError" in violation


def test_fault_appears_after_the_launch_and_stays(double, library):
    double.on_launch = lambda made: FAULT
    ok(launch(function(library)))
    later = [cu.cuCtxSynchronize(), cu.cuMemAlloc(1), launch(kernel(library)), cu.cuStreamQuery(0)]
    assert {error(result) for result in later} == {"ILLEGAL_ADDRESS"}


def test_hang_blocks_waiters_but_not_other_threads(double, library, stream):
    double.on_launch = lambda made: HANG
    before = record(stream)
    ok(launch(function(library), stream=stream))
    waiter = threading.Thread(target=cu.cuStreamSynchronize, args=[stream], daemon=True)
    waiter.start()
    while not double.calls["cuStreamSynchronize"]:
        waiter.join(0.001)
    ok(cu.cuEventQuery(before))
    assert error(cu.cuEventQuery(record(stream))) == "NOT_READY"
    assert waiter.is_alive()


def test_racing_threads_lose_no_launch(double, library):
    def work(_):
        use_device()
        for _ in range(200):
            ok(launch(function(library)))

    double.on_launch = lambda made: None
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert len(double.launches) == double.calls["cuLaunchKernelEx"] == 800


def test_planted_failure_happens_once(double, library):
    double.fail_next("cuMemAlloc", cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY)
    assert [error(cu.cuMemAlloc(1)) for _ in range(2)] == ["OUT_OF_MEMORY", "SUCCESS"]
    assert double.calls["cuMemAlloc"] == 2


def test_quiet_launch_is_neither_checked_nor_logged(double, library):
    double.quiet()
    ok(launch(0, grid=(0, 0, 0)))
    assert (double.launches, double.calls["cuLaunchKernelEx"]) == ([], 0)


def test_child_process_gets_the_double_from_its_environment():
    script = """
from cuda.bindings import driver
from tests.double import Double

driver.cuInit(0)
name = driver.cuDeviceGetName(64, 1)[1].split(bytes(1))[0].decode()
print(name, driver.cuDriverGetVersion()[1], Double.attach().calls["cuInit"])
"""
    output = subprocess.check_output(
        [sys.executable, "-c", script],
        env=os.environ | environment([H100, L4], driver_version=12090),
        cwd=Path(__file__).parents[2],
        text=True,
    )
    assert output == "NVIDIA L4 12090 1\n"


def test_graph_over_freed_memory_is_not_run(double, library, stream):
    address = int(ok(cu.cuMemAlloc(8)))
    ok(cu.cuStreamBeginCapture(stream, GLOBAL))
    arguments = (address + 4, 0, 0), SCALE_TYPES
    ok(launch(function(library, "scale"), stream=stream, arguments=arguments))
    graph = ok(cu.cuGraphInstantiate(ok(cu.cuStreamEndCapture(stream)), 0))
    ok(cu.cuGraphLaunch(graph, stream))
    ok(cu.cuMemFree(address))
    ok(cu.cuGraphLaunch(graph, stream))
    assert double.take_violations() == ["launched a graph over freed memory"]
    assert len(double.launches) == 1


@pytest.mark.parametrize(
    "options", [{"block": (64, 1, 1)}, {"block": (1, 1, 1), "cluster": (2, 1, 1)}]
)
def test_sizes_for_a_kernel_whose_blocks_are_clusters_are_a_violation(double, library, options):
    ok(launch(function(library, "counted"), **options))
    [violation] = double.take_violations()
    assert "blocks are clusters" in violation


def test_an_a10_holds_16_blocks_an_sm(double):
    double.reset([A10])
    use_device()
    plain = function(ok(load(cubin("sm_86"))))
    results = [launch(plain, (n, 1, 1), (64, 1, 1), cooperative=1) for n in (1152, 1153)]
    assert list(map(error, results)) == ["SUCCESS", "COOPERATIVE_LAUNCH_TOO_LARGE"]


@pytest.mark.parametrize(
    ("timing", "expected"),
    [
        ({"tick": 0.5}, 4),
        ({"host_delay": 50}, 54.25),
        ({"host_delay": 50, "fill": 20}, 34.25),
        ({"host_delay": 50, "fill": 60}, 4.25),
    ],
)
def test_events_tick_and_show_any_delay_that_the_gpu_waited_out(double, library, timing, expected):
    double.timing(**timing)
    double.on_launch = lambda made: 4.25
    ok(cu.cuMemsetD8Async(ok(cu.cuMemAlloc(1)), 0, 1, 0))
    start = record()
    ok(launch(function(library)))
    ok(cu.cuEventSynchronize(end := record()))
    assert 1000 * ok(cu.cuEventElapsedTime(start, end)) == pytest.approx(expected)
