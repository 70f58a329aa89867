"""Kernels, and short ways to call whichever driver is loaded."""

import ctypes
import functools

from cuda.bindings import driver as cu
from cuda.bindings import nvrtc

SOURCE = b"""
__device__ int counter = 7;
__managed__ int shared_with_host = 5;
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
extern "C" __global__ void __block_size__((64, 1, 1), (2, 1, 1)) counted() {}
extern "C" __global__ void __cluster_dims__() unsized() {}
extern "C" __global__ void __launch_bounds__(128, 1, 2) capped() {}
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


def device_attribute(name):
    attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return ok(cu.cuDeviceGetAttribute(attribute, 0))


def capability():
    major, minor = (device_attribute(f"COMPUTE_CAPABILITY_{n}") for n in ("MAJOR", "MINOR"))
    return 10 * major + minor
