/* libcuda: the devices, their contexts and their memory, and how entry points are found. */
#define _GNU_SOURCE
#include "dry.h"

#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_DEVICES = 256, MOST_ATTRIBUTES = 512, DEEPEST = 64 };

const bool dry_driver = true; /* Tells this library from NVIDIA's. */

static struct {
    char name[256];
    size_t memory;
    int version, count, attributes[MOST_ATTRIBUTES];
} card;

static struct CUctx_st {
    int number; /* Among all the GPUs, where its place here is among the visible ones. */
    bool active;
} contexts[MOST_DEVICES];

static int visible;
static __thread CUcontext stack[DEEPEST];
static __thread int top;

static const struct {
    const char *name;
    int number;
} attribute_names[] = {
#include "attributes.inc"
};

/* The variable reads "VERSION COUNT MEMORY NAME|ATTRIBUTE=VALUE ATTRIBUTE=VALUE ...". */
static void read_card(void) {
    const char *text = getenv("KBUNDLE_DRY_DRIVER") ?: "";
    char name[128];
    int length = 0, value;
    sscanf(text, "%d %d %zu %255[^|]|%n", &card.version, &card.count, &card.memory, card.name,
           &length);
    while (sscanf(text += length, " %127[^=]=%d%n", name, &value, &length) == 2)
        for (size_t i = 0; i < sizeof attribute_names / sizeof *attribute_names; i++)
            if (!strcmp(attribute_names[i].name, name))
                card.attributes[attribute_names[i].number] = value;
}

static void describe(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_card);
}

/* As with the real driver, the list ends at its first entry that names no GPU. */
static void find_visible(void) {
    describe();
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    for (int number = 0, length; visible < card.count && visible < MOST_DEVICES; number++) {
        if (list) {
            if (sscanf(list, "%d%n", &number, &length) != 1 || number < 0 || number >= card.count)
                break;
            list += length + (list[length] == ',');
        }
        contexts[visible++].number = number;
    }
}

static CUresult check(CUdevice device) {
    return device >= 0 && device < visible ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuInit(unsigned flags) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_visible);
    return visible ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int *version) { GIVE(version, (describe(), card.version)); }

CUresult cuDeviceGetCount(int *count) { GIVE(count, visible); }

CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = ordinal, check(ordinal); }

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
    return *bytes = card.memory, check(device);
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    snprintf(name, length, "%s", card.name);
    return check(device);
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    TRY(check(device));
    GIVE(uuid, (CUuuid){DRY_UUID(contexts[device].number)});
}

CUresult cuDeviceGetPCIBusId(char *text, int length, CUdevice device) {
    TRY(check(device));
    snprintf(text, length, DRY_PCI_FORMAT, contexts[device].number + 1);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    TRY(check(device));
    if (attribute == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID) GIVE(value, contexts[device].number + 1);
    GIVE(value, (unsigned)attribute < MOST_ATTRIBUTES ? card.attributes[attribute] : 0);
}

CUresult cuDeviceComputeCapability(int *major, int *minor, CUdevice device) {
    TRY(cuDeviceGetAttribute(major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
    return cuDeviceGetAttribute(minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    TRY(check(device));
    contexts[device].active = true;
    GIVE(context, &contexts[device]);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    TRY(check(device));
    *flags = 0;
    GIVE(active, contexts[device].active);
}

CUresult cuCtxGetCurrent(CUcontext *context) { GIVE(context, stack[top]); }

CUresult cuCtxSetCurrent(CUcontext context) { GIVE(&stack[top], context); }

CUresult cuCtxPushCurrent(CUcontext context) {
    if (top + 1 == DEEPEST) return CUDA_ERROR_INVALID_VALUE;
    GIVE(&stack[++top], context);
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    if (context) *context = stack[top];
    stack[top] = NULL;
    top -= top > 0;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice_v2(CUdevice *device, CUcontext context) {
    if (!(context = context ?: stack[top])) return CUDA_ERROR_INVALID_CONTEXT;
    GIVE(device, context - contexts);
}

CUresult cuCtxGetDevice(CUdevice *device) { return cuCtxGetDevice_v2(device, NULL); }

CUresult cuCtxGetLimit(size_t *value, CUlimit limit) {
    GIVE(value, limit == CU_LIMIT_STACK_SIZE ? 1 << 10 : 8 << 20);
}

CUresult cuMemGetInfo(size_t *available, size_t *total) {
    CUdevice device;
    TRY(cuCtxGetDevice(&device));
    *total = card.memory;
    GIVE(available, dry_available(device, card.memory));
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    CUdevice device;
    TRY(cuCtxGetDevice(&device));
    return dry_allocate((void **)address, size, DEVICE, device);
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream stream) {
    return cuMemAlloc(address, size);
}

CUresult cuMemFree(CUdeviceptr address) { return dry_free((void *)address); }

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) { return cuMemFree(address); }

/* A reserved range is as good as a mapped one, so there is nothing left for cuMemMap to do. */
CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    return cuMemAlloc(address, size);
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) { return cuMemFree(address); }

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    GIVE(handle, (uintptr_t)dry_handle());
}

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    GIVE(size, 2 << 20);
}

CUresult cuMemGetAddressRange(CUdeviceptr *start, size_t *size, CUdeviceptr address) {
    Allocation found = dry_find((void *)address);
    if (start) *start = (CUdeviceptr)found.start;
    if (size) *size = found.size;
    return found.start ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    Allocation found = dry_find((void *)address);
    if (!found.start) return CUDA_ERROR_INVALID_VALUE;
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: GIVE((CUdeviceptr *)value, address);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: GIVE((int *)value, found.device);
    case CU_POINTER_ATTRIBUTE_CONTEXT: GIVE((CUcontext *)value, &contexts[found.device]);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: GIVE((bool *)value, found.place == MANAGED);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        GIVE((unsigned *)value, found.place == PINNED ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    default: return dry_refuse("give that attribute of a pointer", CUDA_ERROR_NOT_SUPPORTED);
    }
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values,
                                CUdeviceptr address) {
    for (unsigned i = 0; i < count; i++)
        TRY(cuPointerGetAttribute(values[i], attributes[i], address));
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) {
    return dry_copy(to, (void *)from, size);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
    return cuMemcpyDtoH(to, from, size);
}

CUresult cuGetErrorName(CUresult error, const char **name) {
    GIVE(name, error == CUDA_ERROR_NOT_SUPPORTED ? "CUDA_ERROR_NOT_SUPPORTED" : "CUDA_ERROR");
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    GIVE(text, error == CUDA_ERROR_NOT_SUPPORTED ? dry_message() : "invalid argument or context");
}

/* NVIDIA's own runtime asks for the driver's private tables, and is never given them. Its compilers
 * ask too, and do without. */
CUresult cuGetExportTable(const void **table, const CUuuid *id) {
    Dl_info caller = {.dli_fname = "a library"};
    dladdr(__builtin_return_address(0), &caller);
    const char *name = basename(caller.dli_fname);
    if (strstr(name, "nvrtc") || strstr(name, "nvJitLink")) return CUDA_ERROR_NOT_SUPPORTED;
    char what[128];
    snprintf(what, sizeof what, "run %.60s, which has NVIDIA's own CUDA runtime inside", name);
    return dry_refuse(what, CUDA_ERROR_NOT_SUPPORTED);
}

/* Gives the newest version of an entry point, but for those whose callers still ask for an older.
 */
CUresult cuGetProcAddress(const char *name, void **address, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    static const struct {
        const char *name;
        int since;
    } newer[] = {
        {"cuCtxGetDevice_v2", 13000},
        {"cuStreamGetCaptureInfo_v3", 12030},
        {"cuStreamGetCtx_v2", 12050},
    };
    void *self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    *address = NULL;
    for (int revision = 4; revision && !*address; revision--) {
        char symbol[256];
        snprintf(symbol, sizeof symbol, revision > 1 ? "%s_v%d" : "%s", name, revision);
        *address = dlsym(self, symbol);
        for (size_t i = 0; i < sizeof newer / sizeof *newer; i++)
            if (version < newer[i].since && !strcmp(symbol, newer[i].name)) *address = NULL;
    }
    /* Some callers will not start unless all that they ask for is there. */
    *address = *address ?: dlsym(self, "dry_unknown_entry_point");
    if (status) *status = CU_GET_PROC_ADDRESS_SUCCESS;
    return CUDA_SUCCESS;
}

CUresult dry_unknown_entry_point(void) {
    return dry_refuse("call an entry point that cuda.h does not declare", CUDA_ERROR_NOT_SUPPORTED);
}
