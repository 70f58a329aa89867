/* libcudart. Like NVIDIA's, it keeps devices, memory, streams, events and graphs in the driver,
 * whose error numbers are its own. Copies and its own kernels' launches never get that far. */
#include "dry.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

CUresult cuStreamGetCaptureInfo_v2(CUstream, CUstreamCaptureStatus *, cuuint64_t *, CUgraph *,
                                   const CUgraphNode **, size_t *);

/* A thread with no context gets the first device's, as soon as it does some work. */
static cudaError_t bind(void) {
    CUcontext current = NULL;
    cuCtxGetCurrent(&current);
    return current ? cudaSuccess : cudaSetDevice(0);
}

#define DRIVER(call) return bind() ?: (cudaError_t)(call)

static int current_device(void) {
    int device = 0;
    return cudaGetDevice(&device), device;
}

static int attribute(CUdevice_attribute name, int device) {
    int value = 0;
    return cuDeviceGetAttribute(&value, name, device), value;
}

cudaError_t cudaGetLastError(void) { return cudaSuccess; }

const char *cudaGetErrorName(cudaError_t error) {
    return error == cudaErrorNotSupported ? "cudaErrorNotSupported"
           : error                        ? "cudaError"
                                          : "cudaSuccess";
}

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorNotSupported: return dry_message();
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice:
        return "invalid device ordinal (a dry run has as many as `gpus` says)";
    case cudaErrorPeerAccessUnsupported:
        return "peer access is not supported between these two devices";
    default: return "invalid argument";
    }
}

cudaError_t cudaRuntimeGetVersion(int *version) { GIVE(version, CUDART_VERSION); }

cudaError_t cudaDriverGetVersion(int *version) { return (cudaError_t)cuDriverGetVersion(version); }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **address, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
    return (cudaError_t)cuGetProcAddress(name, address, version, flags, (void *)status);
}

cudaError_t cudaGetDriverEntryPoint(const char *name, void **address, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *status) {
    int version;
    TRY(cuDriverGetVersion(&version));
    if (version > CUDART_VERSION) version = CUDART_VERSION;
    return cudaGetDriverEntryPointByVersion(name, address, version, flags, status);
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = 0;
    return cuInit(0) ?: cuDeviceGetCount(count);
}

cudaError_t cudaSetDevice(int device) {
    CUcontext context;
    return cuInit(0) ?: cuDevicePrimaryCtxRetain(&context, device) ?: cuCtxSetCurrent(context);
}

cudaError_t cudaGetDevice(int *device) {
    CUcontext current;
    *device = 0;
    return cuInit(0) ?: cuCtxGetCurrent(&current) ?: current ? cuCtxGetDevice(device) : 0;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr name, int device) {
    return cuInit(0) ?: cuDeviceGetAttribute(value, (CUdevice_attribute)name, device);
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
#define A(name) attribute(CU_DEVICE_ATTRIBUTE_##name, device)
    TRY(cuInit(0));
    *properties = (struct cudaDeviceProp){
        .uuid = {DRY_UUID(A(PCI_BUS_ID) - 1)},
        .pciBusID = A(PCI_BUS_ID),
        .major = A(COMPUTE_CAPABILITY_MAJOR),
        .minor = A(COMPUTE_CAPABILITY_MINOR),
        .multiProcessorCount = A(MULTIPROCESSOR_COUNT),
        .warpSize = A(WARP_SIZE),
        .maxThreadsPerBlock = A(MAX_THREADS_PER_BLOCK),
        .maxThreadsPerMultiProcessor = A(MAX_THREADS_PER_MULTIPROCESSOR),
        .maxBlocksPerMultiProcessor = A(MAX_BLOCKS_PER_MULTIPROCESSOR),
        .maxThreadsDim = {A(MAX_BLOCK_DIM_X), A(MAX_BLOCK_DIM_Y), A(MAX_BLOCK_DIM_Z)},
        .maxGridSize = {A(MAX_GRID_DIM_X), A(MAX_GRID_DIM_Y), A(MAX_GRID_DIM_Z)},
        .regsPerBlock = A(MAX_REGISTERS_PER_BLOCK),
        .regsPerMultiprocessor = A(MAX_REGISTERS_PER_MULTIPROCESSOR),
        .sharedMemPerBlock = A(MAX_SHARED_MEMORY_PER_BLOCK),
        .sharedMemPerBlockOptin = A(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
        .sharedMemPerMultiprocessor = A(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
        .reservedSharedMemPerBlock = A(RESERVED_SHARED_MEMORY_PER_BLOCK),
        .totalConstMem = A(TOTAL_CONSTANT_MEMORY),
        .textureAlignment = A(TEXTURE_ALIGNMENT),
        .l2CacheSize = A(L2_CACHE_SIZE),
        .memoryBusWidth = A(GLOBAL_MEMORY_BUS_WIDTH),
        .integrated = A(INTEGRATED),
        .clusterLaunch = A(CLUSTER_LAUNCH),
        .concurrentKernels = A(CONCURRENT_KERNELS),
        .cooperativeLaunch = A(COOPERATIVE_LAUNCH),
        .ipcEventSupported = A(IPC_EVENT_SUPPORTED),
        .managedMemory = A(MANAGED_MEMORY),
        .memoryPoolsSupported = A(MEMORY_POOLS_SUPPORTED),
        .streamPrioritiesSupported = A(STREAM_PRIORITIES_SUPPORTED),
        .unifiedAddressing = A(UNIFIED_ADDRESSING),
#if CUDART_VERSION < 13000
        .clockRate = A(CLOCK_RATE),
        .memoryClockRate = A(MEMORY_CLOCK_RATE),
#endif
    };
    TRY(cuDeviceGetName(properties->name, sizeof properties->name, device));
    return (cudaError_t)cuDeviceTotalMem(&properties->totalGlobalMem, device);
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int length, int device) {
    snprintf(text, length, DRY_PCI_FORMAT, A(PCI_BUS_ID));
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    return cuInit(0) ?: cuDeviceCanAccessPeer(can, device, peer);
}

cudaError_t cudaDeviceGetP2PAttribute(int *value, enum cudaDeviceP2PAttr name, int device,
                                      int peer) {
    return cuInit(0) ?: cuDeviceGetP2PAttribute(value, (CUdevice_P2PAttribute)name, device, peer);
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *address) {
    DRIVER(cuIpcGetMemHandle((CUipcMemHandle *)handle, (CUdeviceptr)address));
}

cudaError_t cudaIpcOpenMemHandle(void **address, cudaIpcMemHandle_t handle, unsigned flags) {
    DRIVER(cuIpcOpenMemHandle((CUdeviceptr *)address, *(CUipcMemHandle *)&handle, flags));
}

cudaError_t cudaIpcCloseMemHandle(void *address) {
    DRIVER(cuIpcCloseMemHandle((CUdeviceptr)address));
}

cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t *handle, cudaEvent_t event) {
    DRIVER(cuIpcGetEventHandle((CUipcEventHandle *)handle, event));
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t *event, cudaIpcEventHandle_t handle) {
    DRIVER(cuIpcOpenEventHandle(event, *(CUipcEventHandle *)&handle));
}

cudaError_t cudaDeviceGetLimit(size_t *value, enum cudaLimit limit) {
    DRIVER(cuCtxGetLimit(value, (CUlimit)limit));
}

cudaError_t cudaDeviceSynchronize(void) { DRIVER(cuCtxSynchronize()); }

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    DRIVER(cuMemGetInfo(available, total));
}

cudaError_t cudaMalloc(void **address, size_t size) {
    *address = NULL;
    DRIVER(size ? cuMemAlloc((CUdeviceptr *)address, size) : 0);
}

cudaError_t cudaMallocAsync(void **address, size_t size, cudaStream_t stream) {
    return cudaMalloc(address, size);
}

cudaError_t cudaMallocManaged(void **address, size_t size, unsigned flags) {
    DRIVER(dry_allocate(address, size, MANAGED, current_device()));
}

/* Pinned memory belongs to the current device, which torch gives to a tensor that views it. */
cudaError_t cudaMallocHost(void **address, size_t size) {
    DRIVER(dry_allocate(address, size, PINNED, current_device()));
}

cudaError_t cudaHostAlloc(void **address, size_t size, unsigned flags) {
    return cudaMallocHost(address, size);
}

cudaError_t cudaHostGetDevicePointer(void **address, void *host, unsigned flags) {
    GIVE(address, host);
}

cudaError_t cudaHostRegister(void *address, size_t size, unsigned flags) {
    return dry_pin(address, size, current_device());
}

cudaError_t cudaHostUnregister(void *address) { return dry_unpin(address); }

cudaError_t cudaFree(void *address) { DRIVER(cuMemFree((CUdeviceptr)address)); }

cudaError_t cudaFreeAsync(void *address, cudaStream_t stream) { return cudaFree(address); }

cudaError_t cudaFreeHost(void *address) { return dry_free(address); }

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t *pool, int device) {
    GIVE(pool, dry_handle());
}

/* A pool keeps nothing back, and its statistics are not counted. */
cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr name, void *value) {
    if (name < cudaMemPoolAttrReleaseThreshold) GIVE((int *)value, 0);
    GIVE((uint64_t *)value, 0);
}

cudaError_t cudaDeviceGetGraphMemAttribute(int device, enum cudaGraphMemAttributeType name,
                                           void *value) {
    GIVE((uint64_t *)value, 0);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes,
                                     const void *address) {
    Allocation found = dry_find(address);
    GIVE(attributes, ((struct cudaPointerAttributes){
                         .type = (enum cudaMemoryType)found.place,
                         .device = found.start ? found.device : cudaInvalidDeviceId,
                         .devicePointer = found.start ? (void *)address : NULL,
                         .hostPointer = found.place == DEVICE ? NULL : (void *)address,
                     }));
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    DRIVER(dry_copy(to, from, size));
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    return cudaMemcpy(to, from, size, kind);
}

/* A variable's value is not kept, but kernels may find addresses in it. */
cudaError_t cudaMemcpyToSymbol(const void *symbol, const void *from, size_t size, size_t offset,
                               enum cudaMemcpyKind kind) {
    return dry_upload(from, size);
}

cudaError_t cudaMemcpyToSymbolAsync(const void *symbol, const void *from, size_t size,
                                    size_t offset, enum cudaMemcpyKind kind, cudaStream_t stream) {
    return dry_upload(from, size);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    DRIVER(cuCtxGetStreamPriorityRange(least, greatest));
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    DRIVER(cuStreamCreateWithPriority(stream, flags, priority));
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    DRIVER(cuStreamCreate(stream, flags));
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) { DRIVER(cuStreamCreate(stream, 0)); }

cudaError_t cudaStreamDestroy(cudaStream_t stream) { DRIVER(cuStreamDestroy(stream)); }

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
    DRIVER(cuStreamGetPriority(stream, priority));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { DRIVER(cuStreamSynchronize(stream)); }

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    DRIVER(cuStreamWaitEvent(stream, event, flags));
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *data) {
    DRIVER(cuLaunchHostFunc(stream, function, data));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    DRIVER(cuEventCreate(event, flags));
}

cudaError_t cudaEventCreate(cudaEvent_t *event) { DRIVER(cuEventCreate(event, 0)); }

cudaError_t cudaEventDestroy(cudaEvent_t event) { return (cudaError_t)cuEventDestroy(event); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    DRIVER(cuEventRecord(event, stream));
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    DRIVER(cuEventElapsedTime(milliseconds, start, end));
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    DRIVER(cuThreadExchangeStreamCaptureMode((void *)mode));
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    DRIVER(cuStreamBeginCapture(stream, (CUstreamCaptureMode)mode));
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    DRIVER(cuStreamEndCapture(stream, graph));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    DRIVER(cuStreamIsCapturing(stream, (void *)status));
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **after,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData **edges,
#endif
                                     size_t *count) {
#if CUDART_VERSION >= 13000
    if (edges) *edges = NULL;
#endif
    DRIVER(cuStreamGetCaptureInfo_v2(stream, (void *)status, (void *)id, graph, after, count));
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    DRIVER(cuGraphGetNodes(graph, nodes, count));
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *instance, cudaGraph_t graph,
                                          unsigned long long flags) {
    DRIVER(cuGraphInstantiateWithFlags(instance, graph, flags));
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *instance, cudaGraph_t graph,
                                 unsigned long long flags) {
    return cudaGraphInstantiateWithFlags(instance, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t instance, cudaStream_t stream) {
    DRIVER(cuGraphLaunch(instance, stream));
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t *object, void *data, cudaHostFn_t destroy,
                                 unsigned count, unsigned flags) {
    DRIVER(cuUserObjectCreate(object, data, destroy, count, flags));
}

/* What follows is called by the host code that nvcc generates, as crt/host_runtime.h declares it.
 */

typedef struct {
    const void *image;
    Origin *origin;
} Fatbin;

typedef struct Registered {
    const void *stub;
    Kernel kernel; /* With no size, since reading each image would slow torch's import. */
    struct Registered *earlier;
} Registered;

static Registered *latest; /* Libraries are loaded one at a time, so this needs no lock. */

static __thread struct {
    dim3 grid, block;
    size_t shared;
    void *stream;
} configured;

void **__cudaRegisterFatBinary(void *image) {
    Fatbin *fatbin = malloc(sizeof *fatbin);
    *fatbin = (Fatbin){image, dry_library_at(image)};
    return (void **)fatbin;
}

void __cudaRegisterFunction(const Fatbin *fatbin, const char *stub, char *symbol,
                            const char *name) {
    Registered *entry = malloc(sizeof *entry);
    *entry = (Registered){stub, {fatbin->image, 0, name, fatbin->origin}, latest};
    latest = entry;
}

char __cudaInitModule(void **image) { return true; }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
    GIVE(&configured, ((typeof(configured)){grid, block, shared, stream}));
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
    *grid = configured.grid, *block = configured.block, *shared = configured.shared;
    GIVE(stream, configured.stream);
}

cudaError_t __cudaGetKernel(cudaKernel_t *kernel, const void *stub) { GIVE(kernel, (void *)stub); }

static cudaError_t launch(const void *stub, void **arguments) {
    TRY(bind());
    if (dry_in_operator()) return cudaSuccess;
    for (Registered *entry = latest; entry; entry = entry->earlier)
        if (entry->stub == stub) {
            Kernel kernel = dry_kernel(entry->kernel.image, entry->kernel.name);
            /* Host code that a JIT has linked in memory is in no library. */
            if (!entry->kernel.is_logged && !entry->kernel.origin)
                entry->kernel.origin = dry_origin("", kernel.image, kernel.size, false);
            dry_log_launch(&entry->kernel);
            return dry_launch(&kernel, arguments);
        }
    /* A kernel from the driver may take a stub's place, as in FlashInfer's FP8 products. */
    if (dry_is_function(stub))
        DRIVER(cuLaunchKernel((CUfunction)stub, 1, 1, 1, 1, 1, 1, 0, NULL, arguments, NULL));
    return dry_write(NULL);
}

#define LAUNCHER(name, Handle)                                                            \
    cudaError_t name(Handle stub, dim3 grid, dim3 block, void **arguments, size_t shared, \
                     cudaStream_t stream) {                                               \
        return launch(stub, arguments);                                                   \
    }

LAUNCHER(__cudaLaunchKernel, cudaKernel_t)
LAUNCHER(cudaLaunchKernel, const void *)
LAUNCHER(cudaLaunchCooperativeKernel, const void *)

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *stub,
                                void **arguments) {
    return launch(stub, arguments);
}

/* These shape only launches that are dropped, so a light kernel stands for all. */
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *stub) {
    int device = current_device(),
        sm = A(COMPUTE_CAPABILITY_MAJOR) * 10 + A(COMPUTE_CAPABILITY_MINOR);
    GIVE(attributes, ((struct cudaFuncAttributes){
                         .maxThreadsPerBlock = A(MAX_THREADS_PER_BLOCK),
                         .maxDynamicSharedSizeBytes = A(MAX_SHARED_MEMORY_PER_BLOCK),
                         .numRegs = 32,
                         .ptxVersion = sm,
                         .binaryVersion = sm,
                     }));
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *stub,
                                                          int threads, size_t shared) {
    GIVE(blocks, 1);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *stub,
                                                                   int threads, size_t shared,
                                                                   unsigned flags) {
    GIVE(blocks, 1);
}
