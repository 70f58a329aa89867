/* Initialisation, and what each GPU says about itself. */
#include "double.h"

#include <stdio.h>

CUresult cuInit(unsigned flags) {
    ENTER_UNINITIALISED();
    REQUIRE(flags == 0, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(!driver.forked, CUDA_ERROR_NOT_INITIALIZED);
    REQUIRE(driver.gpu_count > 0, CUDA_ERROR_NO_DEVICE);
    driver.initialised = true;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    ENTER_UNINITIALISED();
    *version = driver.version;
    return CUDA_SUCCESS;
}

CUresult check_device(CUdevice device) {
    return device >= 0 && device < driver.gpu_count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetCount(int *count) {
    ENTER();
    *count = driver.gpu_count;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ENTER();
    TRY(check_device(ordinal));
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    ENTER();
    TRY(check_device(device));
    REQUIRE(length > 0, CUDA_ERROR_INVALID_VALUE);
    snprintf(name, length, "%s", driver.gpus[device].name);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
    ENTER();
    TRY(check_device(device));
    *bytes = driver.gpus[device].memory;
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer) {
    ENTER();
    TRY(check_device(device));
    TRY(check_device(peer));
    *can = device != peer;
    return CUDA_SUCCESS;
}

static bool is_datacentre(const Gpu *gpu) {
    return gpu->capability == 80 || gpu->capability / 10 == 9 || gpu->capability / 10 == 10;
}

int reserved_shared(const Gpu *gpu) { return gpu->capability >= 80 ? 1024 : 0; }

int threads_per_sm(const Gpu *gpu) {
    if (gpu->capability == 107) return 1024;
    return is_datacentre(gpu) ? 2048 : gpu->capability >= 80 ? 1536 : 1024;
}

int blocks_per_sm(const Gpu *gpu) {
    if (gpu->capability == 107) return 16;
    return is_datacentre(gpu) ? 32 : gpu->capability >= 89 ? 24 : 16;
}

/* Anything not listed reads as zero, which for most attributes means "not supported". */
static int attribute_of(CUdevice device, CUdevice_attribute attribute) {
    const Gpu *gpu = &driver.gpus[device];
#define ATTRIBUTE(name, value) \
    case CU_DEVICE_ATTRIBUTE_##name: return value
    switch (attribute) {
        ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR, gpu->capability / 10);
        ATTRIBUTE(COMPUTE_CAPABILITY_MINOR, gpu->capability % 10);
        ATTRIBUTE(MULTIPROCESSOR_COUNT, gpu->sm_count);
        ATTRIBUTE(WARP_SIZE, WARP);
        ATTRIBUTE(MAX_THREADS_PER_BLOCK, MAX_THREADS);
        ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR, threads_per_sm(gpu));
        ATTRIBUTE(MAX_BLOCKS_PER_MULTIPROCESSOR, blocks_per_sm(gpu));
        ATTRIBUTE(MAX_BLOCK_DIM_X, MAX_BLOCK.x);
        ATTRIBUTE(MAX_BLOCK_DIM_Y, MAX_BLOCK.y);
        ATTRIBUTE(MAX_BLOCK_DIM_Z, MAX_BLOCK.z);
        ATTRIBUTE(MAX_GRID_DIM_X, MAX_GRID.x);
        ATTRIBUTE(MAX_GRID_DIM_Y, MAX_GRID.y);
        ATTRIBUTE(MAX_GRID_DIM_Z, MAX_GRID.z);
        ATTRIBUTE(MAX_REGISTERS_PER_BLOCK, REGISTER_FILE);
        ATTRIBUTE(MAX_REGISTERS_PER_MULTIPROCESSOR, REGISTER_FILE);
        ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK, DEFAULT_SHARED);
        ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, gpu->shared_optin);
        ATTRIBUTE(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, gpu->shared_optin + reserved_shared(gpu));
        ATTRIBUTE(RESERVED_SHARED_MEMORY_PER_BLOCK, reserved_shared(gpu));
        ATTRIBUTE(TOTAL_CONSTANT_MEMORY, 65536);
        ATTRIBUTE(L2_CACHE_SIZE, gpu->l2_size);
        ATTRIBUTE(CLOCK_RATE, 1500000);
        ATTRIBUTE(MEMORY_CLOCK_RATE, 1600000);
        ATTRIBUTE(GLOBAL_MEMORY_BUS_WIDTH, is_datacentre(gpu) ? 5120 : 256);
        ATTRIBUTE(PCI_BUS_ID, device + 1);
        ATTRIBUTE(CONCURRENT_KERNELS, 1);
        ATTRIBUTE(UNIFIED_ADDRESSING, 1);
        ATTRIBUTE(MEMORY_POOLS_SUPPORTED, 1);
        ATTRIBUTE(COOPERATIVE_LAUNCH, 1);
        ATTRIBUTE(CLUSTER_LAUNCH, gpu->capability >= 90);
        ATTRIBUTE(TENSOR_MAP_ACCESS_SUPPORTED, gpu->capability >= 90);
    default: return 0;
    }
#undef ATTRIBUTE
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    ENTER();
    TRY(check_device(device));
    *value = attribute_of(device, attribute);
    return CUDA_SUCCESS;
}
