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
    int version, count, peer_link, attributes[MOST_ATTRIBUTES];
} card;

static struct CUctx_st {
    int number; /* Among all the GPUs, where its place here is among the visible ones. */
    bool active;
} contexts[MOST_DEVICES];

static int visible;
static __thread CUcontext stack[DEEPEST];
static __thread int top;

typedef struct {
    const char *name;
    int number;
} Named;

static const Named attribute_names[] = {
#include "attributes.inc"
};

/* The version of CUDA that brought each entry point. */
static const Named first_releases[] = {
#include "releases.inc"
};

#define LOOK_UP(table, name) look_up(table, sizeof table / sizeof *table, name)

/* Gives 0 for a name that is not there. */
static int look_up(const Named *table, size_t count, const char *name) {
    while (count--)
        if (!strcmp(table[count].name, name)) return table[count].number;
    return 0;
}

/* The variable reads "VERSION COUNT MEMORY PEER_LINK NAME|ATTRIBUTE=VALUE ATTRIBUTE=VALUE ...". */
static void read_card(void) {
    const char *text = getenv("KBUNDLE_DRY_DRIVER") ?: "";
    char name[128];
    int length = 0, value, number;
    sscanf(text, "%d %d %zu %d %255[^|]|%n", &card.version, &card.count, &card.memory,
           &card.peer_link, card.name, &length);
    card.memory += strtoull(getenv("KBUNDLE_DRY_EXTRA_MEMORY") ?: "0", NULL, 10);
    while (sscanf(text += length, " %127[^=]=%d%n", name, &value, &length) == 2)
        if ((number = LOOK_UP(attribute_names, name))) card.attributes[number] = value;
}

static void describe(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_card);
}

/* The GPU that an entry of CUDA_VISIBLE_DEVICES names, or -1. A UUID may be cut short, so long as
 * only one GPU's starts that way. */
static int gpu_named(const char *entry, bool by_uuid) {
    int found = -1;
    if (!by_uuid) return sscanf(entry, "%d", &found) == 1 && found < card.count ? found : -1;
    size_t length = strcspn(entry, ",");
    for (int number = 0; number < card.count && length > strlen("GPU-"); number++) {
        const unsigned char bytes[] = DRY_UUID(number);
        char uuid[48] = "GPU", *end = uuid + strlen(uuid);
        for (int i = 0; i < 16; i++) {
            bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
            end += sprintf(end, starts_group ? "-%02x" : "%02x", bytes[i]);
        }
        if (strncmp(uuid, entry, length)) continue;
        if (found >= 0) return -1;
        found = number;
    }
    return found;
}

/* The list ends at its first entry that names no GPU. One that names a GPU twice leaves none. */
static void find_visible(void) {
    describe();
    const char *entry = getenv("CUDA_VISIBLE_DEVICES");
    if (!entry)
        for (; visible < card.count && visible < MOST_DEVICES; visible++)
            contexts[visible].number = visible;
    bool by_uuid = entry && !strncmp(entry, "GPU-", strlen("GPU-"));
    for (int number; entry && (number = gpu_named(entry, by_uuid)) >= 0;) {
        for (int earlier = 0; earlier < visible; earlier++)
            if (contexts[earlier].number == number) {
                visible = 0;
                return;
            }
        contexts[visible++].number = number;
        if ((entry = strchr(entry, ','))) entry++;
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

PeerLink dry_peer_link(void) { return card.peer_link; }

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer) {
    TRY(check(device) ?: check(peer));
    GIVE(can, device != peer && card.peer_link);
}

CUresult cuDeviceGetP2PAttribute(int *value, CUdevice_P2PAttribute attribute, CUdevice device,
                                 CUdevice peer) {
    TRY(device == peer ? CUDA_ERROR_INVALID_DEVICE : check(device) ?: check(peer));
    switch (attribute) {
    case CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED:
    case CU_DEVICE_P2P_ATTRIBUTE_CUDA_ARRAY_ACCESS_SUPPORTED: GIVE(value, card.peer_link >= PCIE);
    case CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED: GIVE(value, card.peer_link == NVLINK);
#if CUDA_VERSION >= 13000
    case CU_DEVICE_P2P_ATTRIBUTE_ONLY_PARTIAL_NATIVE_ATOMIC_SUPPORTED:
#endif
    case CU_DEVICE_P2P_ATTRIBUTE_PERFORMANCE_RANK: GIVE(value, 0);
    default: return CUDA_ERROR_INVALID_VALUE;
    }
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

/* Every attribute of an address that CUDA does not know is zero. */
static CUresult pointer_attribute(void *value, CUpointer_attribute attribute, void *address) {
    Allocation found = dry_find(address);
    bool known = found.start;
    CUmemorytype type = found.place == PINNED ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
#define CASE(name, Type, answer) \
    case CU_POINTER_ATTRIBUTE_##name: GIVE((Type *)value, known ? (answer) : 0)
    switch (attribute) {
        CASE(CONTEXT, CUcontext, &contexts[found.device]);
        CASE(MEMORY_TYPE, unsigned, type);
        CASE(DEVICE_POINTER, void *, address);
        CASE(HOST_POINTER, void *, found.place == DEVICE ? NULL : address);
        CASE(SYNC_MEMOPS, bool, false);
        CASE(BUFFER_ID, unsigned long long, found.id);
        CASE(IS_MANAGED, bool, found.place == MANAGED);
        CASE(DEVICE_ORDINAL, int, found.device);
        CASE(RANGE_START_ADDR, void *, found.start);
        CASE(RANGE_SIZE, size_t, found.size);
        CASE(MAPPED, bool, true);
        CASE(IS_LEGACY_CUDA_IPC_CAPABLE, bool, found.place == DEVICE && found.backing == OWN);
        CASE(ALLOWED_HANDLE_TYPES, unsigned, dry_handle_types(address));
        CASE(MEMPOOL_HANDLE, CUmemoryPool, NULL);
#if CUDA_VERSION >= 12080
        CASE(IS_HW_DECOMPRESS_CAPABLE, bool, false);
#endif
    default: return dry_refuse("give that attribute of a pointer", CUDA_ERROR_NOT_SUPPORTED);
    }
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    Place place = dry_find((void *)address).place;
    if (place == PAGEABLE || (place == DEVICE && attribute == CU_POINTER_ATTRIBUTE_HOST_POINTER))
        return CUDA_ERROR_INVALID_VALUE;
    return pointer_attribute(value, attribute, (void *)address);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values,
                                CUdeviceptr address) {
    for (unsigned i = 0; i < count; i++)
        TRY(pointer_attribute(values[i], attributes[i], (void *)address));
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) {
    return dry_upload(from, size) ?: dry_write((void *)to);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
    return cuMemcpyHtoD(to, from, size);
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) {
    return dry_copy(to, (void *)from, size);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
    return cuMemcpyDtoH(to, from, size);
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr to, cuuint32_t value, unsigned flags) {
    return dry_write((void *)to);
}

CUresult cuStreamWriteValue64(CUstream stream, CUdeviceptr to, cuuint64_t value, unsigned flags) {
    return cuMemcpyHtoD(to, &value, sizeof value);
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
    char what[256];
    if (strstr(name, "libcudart") == name) {
        snprintf(what, sizeof what,
                 "run NVIDIA's own %.60s, and stands in for it only if torch is imported first",
                 name);
    } else {
        dry_log("hidden", name, dry_library_at(__builtin_return_address(0)));
        snprintf(what, sizeof what, "run %.60s, which has NVIDIA's own CUDA runtime inside, unless "
                                    "nvcc links it with `--cudart shared`%s",
                 name, dry_hooks.refuse ? "" : " and the program imports torch first");
    }
    return dry_refuse_aloud(what, CUDA_ERROR_NOT_SUPPORTED);
}

static CUresult undeclared_entry_point(void) {
    return dry_refuse("call an entry point that cuda.h does not declare", CUDA_ERROR_NOT_SUPPORTED);
}

/* The newest version of an entry point, except for those whose callers still ask for an older. */
static void *entry_point(const char *name, int version) {
    static const Named newer[] = {
        {"cuCtxGetDevice_v2", 13000},
        {"cuMulticastBindAddr_v2", 13010},
        {"cuMulticastBindMem_v2", 13010},
        {"cuStreamGetCaptureInfo_v3", 12030},
        {"cuStreamGetCtx_v2", 12050},
    };
    void *self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), *address;
    for (int revision = 4; revision; revision--) {
        char symbol[256];
        snprintf(symbol, sizeof symbol, revision > 1 ? "%s_v%d" : "%s", name, revision);
        if (version >= LOOK_UP(newer, symbol) && (address = dlsym(self, symbol))) return address;
    }
    return undeclared_entry_point;
}

CUresult cuGetProcAddress(const char *name, void **address, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    describe();
    *address = NULL;
    if (version > card.version) return CUDA_ERROR_INVALID_VALUE;
    CUdriverProcAddressQueryResult result = CU_GET_PROC_ADDRESS_SUCCESS;
    int since = LOOK_UP(first_releases, name);
    /* The installed headers may be older than this driver, and so not know all that it has. */
    if (!since && version <= CUDA_VERSION) result = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    else if (version < since) result = CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
    else *address = entry_point(name, version);
    if (status) *status = result;
    return CUDA_SUCCESS;
}
