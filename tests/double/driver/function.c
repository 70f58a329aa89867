/* A function's attributes, and how many of its blocks an SM holds. */
#include "double.h"

#include <sys/param.h>

/* An SM splits its registers among four schedulers, and deals them out to warps in units. */
enum { SCHEDULERS = 4, REGISTER_UNIT = 256 };

/* Takes a function of `context`, or a kernel, which it loads there. */
CUresult find_function(CUfunction handle, Context *context, Function **function) {
    TRY(check_context(context));
    Kernel *kernel = find(handle, KERNEL);
    if (kernel) return load_function(kernel, context, function);
    *function = find(handle, FUNCTION);
    REQUIRE(*function && (*function)->object.context == context, CUDA_ERROR_INVALID_HANDLE);
    return CUDA_SUCCESS;
}

static int first_set(int own, int inherited, int otherwise) {
    return own >= 0 ? own : inherited >= 0 ? inherited : otherwise;
}

/* What was set on the function wins over what was set on its kernel, in whichever order. */
Settings settings_of(const Function *function) {
    const Kernel *kernel = function->kernel;
    Settings own = function->settings,
             inherited = kernel->settings[function->object.context->device];
    return (Settings){
        .max_dynamic_shared = first_set(own.max_dynamic_shared, inherited.max_dynamic_shared,
                                        DEFAULT_SHARED - kernel->info->static_shared),
        .large_clusters = first_set(own.large_clusters, inherited.large_clusters, 0),
    };
}

/* The most threads of this kernel that an SM has registers for. */
unsigned register_limit(const KernelInfo *info) {
    unsigned per_warp = roundup(MAX(info->registers, 1) * WARP, REGISTER_UNIT);
    return REGISTER_FILE / SCHEDULERS / per_warp * SCHEDULERS * WARP;
}

unsigned resident_blocks(const Function *function, unsigned threads, size_t shared) {
    const Gpu *gpu = function->object.context->gpu;
    const KernelInfo *info = function->kernel->info;
    if (threads > MAX_THREADS || shared > (size_t)settings_of(function).max_dynamic_shared)
        return 0;
    unsigned blocks = MIN(register_limit(info), threads_per_sm(gpu)) / roundup(threads, WARP);
    size_t unit = gpu->capability >= 80 ? 128 : 256;
    size_t needed = roundup(shared + info->static_shared + reserved_shared(gpu), unit);
    if (needed) blocks = MIN(blocks, (gpu->shared_optin + reserved_shared(gpu)) / needed);
    return MIN(blocks, blocks_per_sm(gpu));
}

static CUresult set_attribute(Settings *settings, const KernelInfo *info, const Gpu *gpu,
                              CUfunction_attribute attribute, int value) {
    switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
        REQUIRE(value >= 0 && value <= gpu->shared_optin - (int)info->static_shared,
                CUDA_ERROR_INVALID_VALUE);
        settings->max_dynamic_shared = value;
        return CUDA_SUCCESS;
    case CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED:
        settings->large_clusters = value != 0;
        return CUDA_SUCCESS;
    case CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT:
        return value >= -1 && value <= 100 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    case CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE: return CUDA_SUCCESS;
    default: return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel handle,
                              CUdevice device) {
    ENTER();
    TRY(check_device(device));
    Kernel *kernel = find(handle, KERNEL);
    REQUIRE(kernel, CUDA_ERROR_INVALID_HANDLE);
    return set_attribute(&kernel->settings[device], kernel->info, &driver.gpus[device], attribute,
                         value);
}

/* Declares `function`. The cuFunc calls take no kernel handles, and use the function's context. */
#define ENTER_FUNCTION(handle)                    \
    ENTER();                                      \
    Function *function = find(handle, FUNCTION);  \
    REQUIRE(function, CUDA_ERROR_INVALID_HANDLE); \
    TRY(check_context(function->object.context))

CUresult cuFuncLoad(CUfunction handle) {
    ENTER_FUNCTION(handle);
    return CUDA_SUCCESS;
}

CUresult cuFuncSetCacheConfig(CUfunction handle, CUfunc_cache config) {
    ENTER_FUNCTION(handle);
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
    ENTER_FUNCTION(handle);
    return set_attribute(&function->settings, function->kernel->info, function->object.context->gpu,
                         attribute, value);
}

static unsigned max_threads(const KernelInfo *info) {
    uint64_t declared = MAX(volume(info->max_block), volume(info->required_block));
    return MIN(register_limit(info), declared ? declared : MAX_THREADS);
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction handle) {
    ENTER_FUNCTION(handle);
    const KernelInfo *info = function->kernel->info;
#define ATTRIBUTE(name, answer) \
    case CU_FUNC_ATTRIBUTE_##name: *value = answer; return CUDA_SUCCESS
    switch (attribute) {
        ATTRIBUTE(MAX_THREADS_PER_BLOCK, max_threads(info));
        ATTRIBUTE(NUM_REGS, info->registers);
        ATTRIBUTE(SHARED_SIZE_BYTES, info->static_shared);
        ATTRIBUTE(LOCAL_SIZE_BYTES, info->frame);
        ATTRIBUTE(BINARY_VERSION, function->kernel->library->cubin.capability);
        ATTRIBUTE(MAX_DYNAMIC_SHARED_SIZE_BYTES, settings_of(function).max_dynamic_shared);
        ATTRIBUTE(NON_PORTABLE_CLUSTER_SIZE_ALLOWED, settings_of(function).large_clusters);
        ATTRIBUTE(REQUIRED_CLUSTER_WIDTH, info->cluster.x);
        ATTRIBUTE(REQUIRED_CLUSTER_HEIGHT, info->cluster.y);
        ATTRIBUTE(REQUIRED_CLUSTER_DEPTH, info->cluster.z);
    default: return CUDA_ERROR_NOT_SUPPORTED;
    }
#undef ATTRIBUTE
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction handle, int threads,
                                                     size_t shared) {
    ENTER_CONTEXT();
    Function *function;
    TRY(find_function(handle, context, &function));
    REQUIRE(threads > 0, CUDA_ERROR_INVALID_VALUE);
    *blocks = resident_blocks(function, threads, shared);
    return CUDA_SUCCESS;
}
