/* The table of entry points: how the bindings find them, how often each was called, and which
 * should fail next. */
#include "control.h"

typedef struct {
    const char *name;
    void *address;
    int since, only; /* The versions that it answers for. */
    size_t calls;
    CUresult planted;
} Entry;

/* cuda.h renames many functions by macro, so this pairs the plain name with the newest version. */
#define ENTRY(function) {.name = #function, .address = function}
/* For names that the bindings ask for under two signatures. It must follow the plain entry. */
#define ENTRY_V2(function, version) {.name = #function, .address = function##_v2, .since = version}

static Entry entries[] = {
    ENTRY(cuCtxGetCurrent),
    ENTRY(cuCtxGetDevice),
    ENTRY_V2(cuCtxGetDevice, 13000),
    ENTRY(cuCtxGetLimit),
    ENTRY(cuCtxGetStreamPriorityRange),
    ENTRY(cuCtxPopCurrent),
    ENTRY(cuCtxPushCurrent),
    ENTRY(cuCtxSetCurrent),
    ENTRY(cuCtxSetLimit),
    ENTRY(cuCtxSynchronize),
    ENTRY_V2(cuCtxSynchronize, 13000),
    ENTRY(cuDeviceCanAccessPeer),
    ENTRY(cuDeviceGet),
    ENTRY(cuDeviceGetAttribute),
    ENTRY(cuDeviceGetCount),
    ENTRY(cuDeviceGetMemPool),
    ENTRY(cuDeviceGetName),
    ENTRY(cuDevicePrimaryCtxGetState),
    ENTRY(cuDevicePrimaryCtxRelease),
    ENTRY(cuDevicePrimaryCtxRetain),
    ENTRY(cuDeviceTotalMem),
    ENTRY(cuDriverGetVersion),
    ENTRY(cuEventCreate),
    ENTRY(cuEventDestroy),
    ENTRY(cuEventElapsedTime),
    ENTRY(cuEventQuery),
    ENTRY(cuEventRecord),
    ENTRY(cuEventSynchronize),
    ENTRY(cuFuncGetAttribute),
    ENTRY(cuFuncLoad),
    ENTRY(cuFuncSetAttribute),
    ENTRY(cuFuncSetCacheConfig),
    ENTRY(cuGetErrorName),
    ENTRY(cuGetErrorString),
    ENTRY(cuGetExportTable),
    ENTRY(cuGetProcAddress),
    ENTRY(cuGraphAddKernelNode),
    ENTRY(cuGraphCreate),
    ENTRY(cuGraphDestroy),
    ENTRY(cuGraphExecDestroy),
    ENTRY(cuGraphExecKernelNodeSetParams),
    ENTRY(cuGraphGetNodes),
    ENTRY(cuGraphInstantiateWithFlags),
    ENTRY(cuGraphKernelNodeSetAttribute),
    ENTRY(cuGraphLaunch),
    ENTRY(cuGraphRetainUserObject),
    ENTRY(cuInit),
    ENTRY(cuKernelGetFunction),
    ENTRY(cuKernelSetAttribute),
    ENTRY(cuLaunchHostFunc),
    ENTRY(cuLaunchKernel),
    ENTRY(cuLaunchKernelEx),
    ENTRY(cuLibraryGetGlobal),
    ENTRY(cuLibraryGetKernel),
    ENTRY(cuLibraryGetManaged),
    ENTRY(cuLibraryGetModule),
    ENTRY(cuLibraryLoadData),
    ENTRY(cuLibraryUnload),
    ENTRY(cuMemAlloc),
    ENTRY(cuMemAllocAsync),
    ENTRY(cuMemAllocFromPoolAsync),
    ENTRY(cuMemFree),
    ENTRY(cuMemFreeAsync),
    ENTRY(cuMemGetAddressRange),
    ENTRY(cuMemGetInfo),
    ENTRY(cuMemPoolGetAttribute),
    ENTRY(cuMemcpyDtoD),
    ENTRY(cuMemcpyDtoDAsync),
    ENTRY(cuMemcpyDtoH),
    ENTRY(cuMemcpyDtoHAsync),
    ENTRY(cuMemcpyHtoD),
    ENTRY(cuMemcpyHtoDAsync),
    ENTRY(cuMemsetD32),
    ENTRY(cuMemsetD32Async),
    ENTRY(cuMemsetD8),
    ENTRY(cuMemsetD8Async),
    ENTRY(cuModuleGetFunction),
    ENTRY(cuModuleGetGlobal),
    ENTRY(cuModuleLoad),
    ENTRY(cuModuleLoadData),
    ENTRY(cuModuleUnload),
    ENTRY(cuOccupancyMaxActiveBlocksPerMultiprocessor),
    ENTRY(cuPointerGetAttribute),
    ENTRY(cuPointerGetAttributes),
    ENTRY(cuStreamBeginCapture),
    ENTRY(cuStreamCreate),
    ENTRY(cuStreamCreateWithPriority),
    ENTRY(cuStreamDestroy),
    ENTRY(cuStreamEndCapture),
    {.name = "cuStreamGetCaptureInfo", .address = cuStreamGetCaptureInfo_v2, .only = 11030},
    ENTRY(cuStreamGetCtx),
    ENTRY_V2(cuStreamGetCtx, 12050),
    ENTRY(cuStreamGetDevice),
    ENTRY(cuStreamGetFlags),
    ENTRY(cuStreamIsCapturing),
    ENTRY(cuStreamQuery),
    ENTRY(cuStreamSynchronize),
    ENTRY(cuStreamWaitEvent),
    ENTRY(cuTensorMapEncodeTiled),
    ENTRY(cuThreadExchangeStreamCaptureMode),
    ENTRY(cuUserObjectCreate),
};

/* The first entry for a name, which may end in a version such as `_v2`. */
static Entry *find_entry(const char *name) {
    size_t length = strcspn(name, "_");
    for (Entry *entry = entries; entry < entries + COUNT(entries); entry++)
        if (!strncmp(entry->name, name, length) && !entry->name[length]) return entry;
    return NULL;
}

CUresult count_call(const char *function) {
    Entry *entry = find_entry(function);
    CUresult planted = entry->planted;
    entry->calls++;
    entry->planted = CUDA_SUCCESS;
    return planted;
}

void forget_calls(void) {
    for (Entry *entry = entries; entry < entries + COUNT(entries); entry++) {
        entry->calls = 0;
        entry->planted = CUDA_SUCCESS;
    }
}

const char *double_calls(size_t index, size_t *calls) {
    LOCK();
    if (index >= COUNT(entries)) return NULL;
    *calls = entries[index].calls;
    return entries[index].name;
}

bool double_fail_next(const char *name, CUresult error) {
    LOCK();
    Entry *entry = find_entry(name);
    if (entry) entry->planted = error;
    return entry != NULL;
}

static CUresult unsupported(void) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuGetProcAddress(const char *name, void **address, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    /* A stub, not NULL: cuda.core refuses to start if anything that it asks for is missing. */
    *address = unsupported;
    for (const Entry *entry = entries; entry < entries + COUNT(entries); entry++)
        if (!strcmp(entry->name, name) && version >= entry->since &&
            (!entry->only || version == entry->only))
            *address = entry->address;
    if (status) *status = CU_GET_PROC_ADDRESS_SUCCESS;
    return CUDA_SUCCESS;
}

/* NVRTC crashes on a driver that does not export this. */
CUresult cuGetExportTable(const void **table, const CUuuid *id) { return unsupported(); }

typedef struct {
    CUresult code;
    const char *name, *text;
} Error;

static const Error errors[] = {
#include "errors.inc" /* Written by library.py, from cuda.h. */
};

static const Error *find_error(CUresult code) {
    for (const Error *error = errors; error < errors + COUNT(errors); error++)
        if (error->code == code) return error;
    return NULL;
}

CUresult cuGetErrorName(CUresult code, const char **name) {
    const Error *error = find_error(code);
    *name = error ? error->name : NULL;
    return error ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult code, const char **text) {
    const Error *error = find_error(code);
    *text = error ? error->text : NULL;
    return error ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
