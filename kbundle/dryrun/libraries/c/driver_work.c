/* libcuda: streams, events, graphs and kernels. All work is done the moment that it is submitted.
 */
#include "dry.h"

#include <cuda.h>
#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A capture, its graph and that graph's instances are one object, which is never freed. */
struct CUgraph_st {
    bool capturing;
};

struct CUstream_st {
    CUgraph capture;
    int priority;
};

struct CUevent_st {
    CUgraph capture;
    unsigned flags;
};

struct CUfunc_st {
    Kernel kernel;
    Resources resources;
    CUfunction earlier;
    int allows_large_clusters;
    CUfunction earlier_in_any_module;
};

/* A library is a module too. It is never freed, so its image's address always tells it apart. */
struct CUmod_st {
    Kernel whole;
    CUfunction latest;
};

#define NEW(handle) (*(handle) = calloc(1, sizeof **(handle)))

static bool is_default(CUstream stream) {
    return (uintptr_t)stream <= (uintptr_t)CU_STREAM_PER_THREAD;
}

static CUgraph capture_of(CUstream stream) {
    return !is_default(stream) && stream->capture && stream->capture->capturing ? stream->capture
                                                                                : NULL;
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    if (least) *least = 0;
    if (greatest) *greatest = -5;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
    GIVE(&NEW(stream)->priority, priority);
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    return cuStreamCreateWithPriority(stream, flags, 0);
}

CUresult cuStreamGetPriority(CUstream stream, int *priority) {
    GIVE(priority, is_default(stream) ? 0 : stream->priority);
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) { return cuCtxGetCurrent(context); }

CUresult cuStreamDestroy(CUstream stream) { return free(stream), CUDA_SUCCESS; }

CUresult cuEventCreate(CUevent *event, unsigned flags) { GIVE(&NEW(event)->flags, flags); }

/* Every event has already happened, so its handle need only show that it is one. */
static const CUipcEventHandle event_handle = {"kbundle-dry-event"};
enum { IPC_EVENT_FLAGS = CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING };

CUresult cuIpcGetEventHandle(CUipcEventHandle *handle, CUevent event) {
    if (~event->flags & IPC_EVENT_FLAGS) return CUDA_ERROR_INVALID_VALUE;
    GIVE(handle, event_handle);
}

CUresult cuIpcOpenEventHandle(CUevent *event, CUipcEventHandle handle) {
    if (memcmp(&handle, &event_handle, sizeof handle)) return CUDA_ERROR_INVALID_VALUE;
    return cuEventCreate(event, IPC_EVENT_FLAGS);
}

CUresult cuEventDestroy(CUevent event) { return free(event), CUDA_SUCCESS; }

CUresult cuEventRecord(CUevent event, CUstream stream) {
    GIVE(&event->capture, capture_of(stream));
}

/* Made up, and the same every time, so that nothing is chosen by chance. */
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    GIVE(milliseconds, 1);
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    if (event->capture && event->capture->capturing && !is_default(stream))
        stream->capture = event->capture;
    return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *data) {
    if (capture_of(stream))
        return dry_refuse("put a host function in a graph", CUDA_ERROR_NOT_SUPPORTED);
    return function(data), CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    static __thread CUstreamCaptureMode current;
    CUstreamCaptureMode before = current;
    current = *mode;
    GIVE(mode, before);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    if (is_default(stream) || capture_of(stream)) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    NEW(&stream->capture)->capturing = true;
    GIVE(&dry_capture, (uintptr_t)stream->capture);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    if (!(*graph = capture_of(stream))) return CUDA_ERROR_ILLEGAL_STATE;
    (*graph)->capturing = false;
    GIVE(&dry_capture, 0);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    GIVE(status,
         capture_of(stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
}

CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id,
                                   CUgraph *graph, const CUgraphNode **after, size_t *count) {
    if (id) *id = (uintptr_t)capture_of(stream);
    if (graph) *graph = capture_of(stream);
    if (after) *after = NULL;
    if (count) *count = 0;
    return cuStreamIsCapturing(stream, status);
}

CUresult cuStreamGetCaptureInfo_v3(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id,
                                   CUgraph *graph, const CUgraphNode **after,
                                   const CUgraphEdgeData **edges, size_t *count) {
    if (edges) *edges = NULL;
    return cuStreamGetCaptureInfo_v2(stream, status, id, graph, after, count);
}

/* One, since torch warns of an empty graph. */
CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
    if (nodes) return dry_refuse("list a graph's nodes", CUDA_ERROR_NOT_SUPPORTED);
    GIVE(count, 1);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *instance, CUgraph graph,
                                     unsigned long long flags) {
    GIVE(instance, (CUgraphExec)graph);
}

CUresult cuGraphLaunch(CUgraphExec instance, CUstream stream) {
    bool failed = dry_hooks.replay && dry_hooks.replay((uintptr_t)instance);
    return failed ? CUDA_ERROR_NOT_SUPPORTED : CUDA_SUCCESS;
}

CUresult cuUserObjectCreate(CUuserObject *object, void *data, CUhostFn destroy, unsigned count,
                            unsigned flags) {
    GIVE(object, dry_handle());
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    Kernel given = dry_kernel(image, NULL);
    void *copy = memcpy(calloc(given.size + 1, 1), given.image, given.size);
    Origin *origin = dry_library_at(given.image) ?: dry_origin("", copy, given.size, false);
    GIVE(&NEW(module)->whole, ((Kernel){copy, given.size, NULL, origin}));
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count,
                            CUjit_option *options, void **values) {
    return cuModuleLoadData(module, image);
}

CUresult cuModuleLoad(CUmodule *module, const char *path) {
    FILE *file = fopen(path, "rb");
    if (!file) return CUDA_ERROR_FILE_NOT_FOUND;
    size_t size = (fseek(file, 0, SEEK_END), ftell(file));
    rewind(file);
    void *image = calloc(size + sizeof(Elf64_Ehdr), 1);
    bool is_read = image && size && fread(image, 1, size, file) == size;
    if (fclose(file) || !is_read || dry_kernel(image, NULL).size > size)
        return free(image), CUDA_ERROR_INVALID_IMAGE;
    GIVE(&NEW(module)->whole, ((Kernel){image, size, NULL, dry_origin(path, image, size, true)}));
}

CUresult cuLibraryLoadFromFile(CUlibrary *library, const char *path, CUjit_option *options,
                               void **values, unsigned count, CUlibraryOption *library_options,
                               void **library_values, unsigned library_count) {
    return cuModuleLoad((CUmodule *)library, path);
}

CUresult cuLibraryLoadData(CUlibrary *library, const void *image, CUjit_option *options,
                           void **values, unsigned count, CUlibraryOption *library_options,
                           void **library_values, unsigned library_count) {
    return cuModuleLoadData((CUmodule *)library, image);
}

static CUfunction latest_function;

bool dry_is_function(const void *handle) {
    CUfunction function = __atomic_load_n(&latest_function, __ATOMIC_ACQUIRE);
    while (function && function != handle) function = function->earlier_in_any_module;
    return function;
}

/* A kernel is its own function, and has one handle however often it is asked for. */
static CUfunction function_named(CUmodule module, const char *name) {
    CUfunction function = __atomic_load_n(&module->latest, __ATOMIC_ACQUIRE), latest = function;
    for (; function; function = function->earlier)
        if (!strcmp(function->kernel.name, name)) return function;
    *NEW(&function) = (struct CUfunc_st){module->whole, {32, 0, 0, 1024}, latest};
    function->kernel.name = strdup(name);
    if (dry_hooks.describe) dry_hooks.describe(&function->kernel, &function->resources);
    __atomic_store_n(&module->latest, function, __ATOMIC_RELEASE);
    while (!__atomic_compare_exchange_n(&latest_function, &function->earlier_in_any_module,
                                        function, true, __ATOMIC_RELEASE, __ATOMIC_RELAXED)) {}
    return function;
}

/* Production must make a kernel that is asked for by name, even if it is never launched. */
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    CUfunction latest = module->latest;
    *function = function_named(module, name);
    if (module->latest != latest) dry_log("loaded", name, module->whole.origin);
    return CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) {
    return cuModuleGetFunction((CUfunction *)kernel, (CUmodule)library, name);
}

static CUresult list(CUmodule module, const char *const **symbols, unsigned *count) {
    if (!dry_hooks.list) {
        dry_log("hidden", "a module's kernels", module->whole.origin);
        return dry_refuse_aloud("list a module's kernels without torch", CUDA_ERROR_NOT_SUPPORTED);
    }
    return dry_hooks.list(&module->whole, symbols, count) ? CUDA_ERROR_NOT_SUPPORTED : CUDA_SUCCESS;
}

CUresult cuModuleGetFunctionCount(unsigned *count, CUmodule module) {
    const char *const *symbols;
    return list(module, &symbols, count);
}

CUresult cuModuleEnumerateFunctions(CUfunction *functions, unsigned most, CUmodule module) {
    const char *const *symbols;
    unsigned count;
    TRY(list(module, &symbols, &count));
    for (unsigned n = 0; n < count && n < most; n++)
        functions[n] = function_named(module, symbols[n]);
    return CUDA_SUCCESS;
}

CUresult cuLibraryGetKernelCount(unsigned *count, CUlibrary library) {
    return cuModuleGetFunctionCount(count, (CUmodule)library);
}

CUresult cuLibraryEnumerateKernels(CUkernel *kernels, unsigned most, CUlibrary library) {
    return cuModuleEnumerateFunctions((CUfunction *)kernels, most, (CUmodule)library);
}

CUresult cuFuncGetName(const char **name, CUfunction function) {
    GIVE(name, function->kernel.name);
}

CUresult cuKernelGetName(const char **name, CUkernel kernel) {
    return cuFuncGetName(name, (CUfunction)kernel);
}

CUresult cuLibraryGetModule(CUmodule *module, CUlibrary library) {
    GIVE(module, (CUmodule)library);
}

CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel) {
    GIVE(function, (CUfunction)kernel);
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    switch (attribute) {
    case CU_FUNC_ATTRIBUTE_NUM_REGS: GIVE(value, function->resources.registers);
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: GIVE(value, function->resources.static_shared);
    case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES: GIVE(value, function->resources.local);
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: GIVE(value, function->resources.max_threads);
    default: return dry_refuse("give that attribute of a kernel", CUDA_ERROR_NOT_SUPPORTED);
    }
}

CUresult cuKernelGetAttribute(int *value, CUfunction_attribute attribute, CUkernel kernel,
                              CUdevice device) {
    return cuFuncGetAttribute(value, attribute, (CUfunction)kernel);
}

CUresult cuOccupancyAvailableDynamicSMemPerBlock(size_t *bytes, CUfunction function, int blocks,
                                                 int threads) {
    int most;
    TRY(cuDeviceGetAttribute(&most, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 0));
    GIVE(bytes, most / (blocks ? blocks : 1) - function->resources.static_shared);
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function, int threads,
                                                     size_t shared) {
    int room;
    TRY(cuDeviceGetAttribute(&room, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 0));
    if (shared <= (size_t)room / 2)
        return dry_refuse("tell how many blocks share an SM", CUDA_ERROR_NOT_SUPPORTED);
    GIVE(blocks, 1);
}

/* One block on each SM. A real GPU may fit fewer clusters above two, by how it groups its SMs. */
CUresult cuOccupancyMaxActiveClusters(int *clusters, CUfunction function,
                                      const CUlaunchConfig *config) {
    TRY(cuDeviceGetAttribute(clusters, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 0));
    for (unsigned n = 0; n < config->numAttrs; n++) {
        const CUlaunchAttributeValue *value = &config->attrs[n].value;
        if (config->attrs[n].id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
            *clusters /= value->clusterDim.x * value->clusterDim.y * value->clusterDim.z;
    }
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED)
        function->allows_large_clusters = value;
    return CUDA_SUCCESS;
}

/* Eight blocks are portable. A whole Hopper or datacenter Blackwell card allows sixteen. */
CUresult cuOccupancyMaxPotentialClusterSize(int *size, CUfunction function,
                                            const CUlaunchConfig *config) {
    int major;
    TRY(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 0));
    if (major != 9 && major != 10)
        return dry_refuse("tell this card's largest cluster", CUDA_ERROR_NOT_SUPPORTED);
    GIVE(size, function->allows_large_clusters ? 16 : 8);
}

/* The tensor's address is all that is ever read from one. */
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                void *address, const cuuint64_t *shape, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    memcpy(memset(map, 0, sizeof *map), &address, sizeof address);
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared, CUstream stream,
                        void **arguments, void **extra) {
    dry_log_launch(&function->kernel);
    return extra ? dry_write(NULL) : dry_launch(&function->kernel, arguments);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments,
                          void **extra) {
    return cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, NULL, arguments, extra);
}

CUresult cuLaunchCooperativeKernel(CUfunction function, unsigned x, unsigned y, unsigned z,
                                   unsigned block_x, unsigned block_y, unsigned block_z,
                                   unsigned shared, CUstream stream, void **arguments) {
    return dry_launch(&function->kernel, arguments);
}

#if CUDA_VERSION >= 12090
/* The driver's log stays empty. */
CUresult cuLogsRegisterCallback(CUlogsCallback callback, void *data, CUlogsCallbackHandle *handle) {
    if (handle) *handle = dry_handle();
    return CUDA_SUCCESS;
}
#endif
