"""The double refuses what the driver refuses, through the real bindings."""

import ctypes
import functools
import os
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cuda.bindings import driver as cu
from cuda.bindings import nvrtc

from tests.double import A100, B200, FAULT, H100, HANG, L4, Gpu, Launch, environment, fixture

double = fixture.double

SOURCE = b"""
__device__ int counter = 7;
__constant__ float table[2] = {1, 2};

extern "C" __global__ void scale(float *x, char i, double by) { x[counter++] *= by * table[i]; }
extern "C" __global__ void plain() {}
extern "C" __global__ void __launch_bounds__(128) bounded() {}
extern "C" __global__ void tiled() {
    __shared__ volatile int tile[1024];
    tile[threadIdx.x] = tile[counter];
}
extern "C" __global__ void hungry(volatile float *x) {
    float held[96];
    _Pragma("unroll") for (int i = 0; i < 96; i++) held[i] = x[i];
    _Pragma("unroll") for (int i = 0; i < 96; i++) x[i] = held[95 - i];
}
#if __CUDA_ARCH__ >= 900
extern "C" __global__ void __cluster_dims__(2) paired() {}
extern "C" __global__ void __block_size__((64, 1, 1)) exact() {}
#endif
"""
KIB = 1024
NON_BLOCKING = 1
GLOBAL = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
MAX_SHARED = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
SCALE_TYPES = (ctypes.c_void_p, ctypes.c_byte, ctypes.c_double)


def ok(result):
    status, *values = result
    assert int(status) == 0, status
    return values[0] if len(values) == 1 else values


def error(result):
    return result[0].name.removeprefix("CUDA_").removeprefix("ERROR_")


@functools.cache
def cubin(target="sm_90"):
    program = ok(nvrtc.nvrtcCreateProgram(SOURCE, b"kernels.cu", 0, [], []))
    ok(nvrtc.nvrtcCompileProgram(program, 1, [f"-arch={target}".encode()]))
    image = bytes(ok(nvrtc.nvrtcGetCUBINSize(program)))
    ok(nvrtc.nvrtcGetCUBIN(program, image))
    return image


def use_device(ordinal=0):
    ok(cu.cuInit(0))
    ok(cu.cuCtxSetCurrent(ok(cu.cuDevicePrimaryCtxRetain(ordinal))))


def load(image):
    return cu.cuLibraryLoadData(image, [], [], 0, [], [], 0)


def kernel(library, name="plain"):
    return ok(cu.cuLibraryGetKernel(library, name.encode()))


def function(library, name="plain"):
    return ok(cu.cuKernelGetFunction(kernel(library, name)))


def launch(handle, grid=(1, 1, 1), block=(32, 1, 1), shared=0, stream=0, arguments=0, **wanted):
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = block
    config.sharedMemBytes, config.hStream = shared, cu.CUstream(int(stream))
    config.attrs = [attribute(name, value) for name, value in wanted.items()]
    config.numAttrs = len(wanted)
    return cu.cuLaunchKernelEx(config, cu.CUfunction(int(handle)), arguments, 0)


def attribute(name, value):
    made, ids = cu.CUlaunchAttribute(), cu.CUlaunchAttributeID
    if name == "cluster":
        made.id = ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        made.value.clusterDim.x, made.value.clusterDim.y, made.value.clusterDim.z = value
    elif name == "cooperative":
        made.id, made.value.cooperative = ids.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, value
    else:
        made.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        made.value.programmaticStreamSerializationAllowed = value
    return made


def record(stream=0):
    event = ok(cu.cuEventCreate(0))
    ok(cu.cuEventRecord(event, stream))
    return event


def capture(stream, handle):
    ok(cu.cuStreamBeginCapture(stream, GLOBAL))
    ok(launch(handle, stream=stream))
    return ok(cu.cuGraphInstantiate(ok(cu.cuStreamEndCapture(stream)), 0))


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


def test_new_thread_has_no_context(library):
    with ThreadPoolExecutor() as pool:
        assert error(pool.submit(launch, function(library)).result()) == "INVALID_CONTEXT"


def test_forked_child_of_an_initialised_parent_cannot_use_cuda(library):
    if (child := os.fork()) == 0:
        os._exit(int(cu.cuInit(0)[0]) + int(cu.cuMemAlloc(1)[0]))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status == 2 * int(cu.CUresult.CUDA_ERROR_NOT_INITIALIZED)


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


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("plain", {"grid": (0, 1, 1)}, "INVALID_VALUE"),
        ("plain", {"grid": (1, 65536, 1)}, "INVALID_VALUE"),
        ("plain", {"block": (1, 1, 65)}, "INVALID_VALUE"),
        ("plain", {"block": (32, 33, 1)}, "INVALID_VALUE"),
        ("bounded", {"block": (128, 1, 1)}, "SUCCESS"),
        ("bounded", {"block": (129, 1, 1)}, "INVALID_VALUE"),
        ("exact", {"block": (64, 1, 1)}, "SUCCESS"),
        ("exact", {"block": (32, 2, 1)}, "INVALID_VALUE"),
        ("hungry", {"block": (1024, 1, 1)}, "LAUNCH_OUT_OF_RESOURCES"),
        ("scale", {}, "INVALID_VALUE"),
        ("plain", {"shared": 48 * KIB}, "SUCCESS"),
        ("plain", {"shared": 48 * KIB + 1}, "INVALID_VALUE"),
        ("tiled", {"shared": 44 * KIB}, "SUCCESS"),
        ("tiled", {"shared": 44 * KIB + 1}, "INVALID_VALUE"),
        ("plain", {"grid": (3, 1, 1), "cluster": (2, 1, 1)}, "INVALID_CLUSTER_SIZE"),
        ("plain", {"grid": (16, 1, 1), "cluster": (16, 1, 1)}, "INVALID_CLUSTER_SIZE"),
        ("paired", {"grid": (3, 1, 1)}, "INVALID_CLUSTER_SIZE"),
        ("paired", {"grid": (4, 1, 1), "cluster": (4, 1, 1)}, "INVALID_CLUSTER_SIZE"),
        ("plain", {"grid": (132 * 32, 1, 1), "cooperative": 1}, "SUCCESS"),
        ("plain", {"grid": (132 * 32 + 1, 1, 1), "cooperative": 1}, "COOPERATIVE_LAUNCH_TOO_LARGE"),
    ],
)
def test_launch_is_held_to_the_limits_of_kernel_and_device(
    double, library, name, options, expected
):
    assert error(launch(function(library, name), **options)) == expected
    assert len(double.launches) == (expected == "SUCCESS")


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


def test_foreign_images_and_unknown_names_are_refused(library):
    assert error(load(b"not a cubin")) == "INVALID_IMAGE"
    assert error(cu.cuLibraryGetKernel(library, b"absent")) == "NOT_FOUND"
    assert error(cu.cuLibraryGetGlobal(library, b"absent")) == "NOT_FOUND"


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


@pytest.mark.parametrize(
    "call", [cu.cuStreamSynchronize, lambda _: cu.cuCtxSynchronize(), lambda _: cu.cuMemAlloc(1)]
)
def test_waiting_or_allocating_spoils_a_capture(stream, call):
    ok(cu.cuStreamBeginCapture(stream, GLOBAL))
    assert error(call(stream)) == "STREAM_CAPTURE_UNSUPPORTED"
    assert error(cu.cuStreamEndCapture(stream)) == "STREAM_CAPTURE_INVALIDATED"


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


def test_tensor_map_depends_only_on_its_arguments(library):
    def encode(address):
        return cu.cuTensorMapEncodeTiled(
            cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
            2,
            address,
            [cu.cuuint64_t(64)] * 2,
            [cu.cuuint64_t(256)],
            [cu.cuuint32_t(8)] * 2,
            [cu.cuuint32_t(1)] * 2,
            cu.CUtensorMapInterleave(0),
            cu.CUtensorMapSwizzle(0),
            cu.CUtensorMapL2promotion(0),
            cu.CUtensorMapFloatOOBfill(0),
        )

    maps = [ok(encode(address)) for address in (256, 256, 512)]
    first, again, other = (ctypes.string_at(made.getPtr(), 128) for made in maps)
    assert first == again != other
    assert error(encode(264)) == "INVALID_VALUE"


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
