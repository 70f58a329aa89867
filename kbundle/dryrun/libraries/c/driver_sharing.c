/* libcuda: memory that peers share, by IPC handles, by virtual memory management and by multicast.
 *
 * No byte passes between processes. A handle carries only a description, and whoever opens it gets
 * fresh memory. At both ends the memory is marked as shared, so that its values are all made up. */
#define _GNU_SOURCE
#include "dry.h"

#include <cuda.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { IPC_MEMORY = 0x6b62696d, PHYSICAL = 0x6b627068, GRANULARITY = 2 << 20 };

/* What a CUipcMemHandle holds. */
typedef struct {
    int magic, process, bus;
    unsigned long long id;
    size_t size;
} Exported;

typedef struct Opened {
    Exported exported;
    void *address;
    int uses;
    struct Opened *next;
} Opened;

/* What the file of a shareable handle holds. */
typedef struct {
    int magic;
    bool is_multicast;
    size_t size;
    CUmemAllocationProp properties;
} Description;

/* A CUmemGenericAllocationHandle points to one. Each mapping counts as a use. */
typedef struct Physical {
    Description description;
    bool is_own, is_shared;
    int uses;
    struct Physical *next;
} Physical;

typedef struct Mapping {
    CUdeviceptr start;
    size_t size;
    Physical *physical;
    struct Mapping *next;
} Mapping;

static Opened *opened;
static Physical *physicals;
static Mapping *mappings;

/* It guards those lists. No hook is called under it, since a hook waits for Python's lock. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void unlock(int *held) { pthread_mutex_unlock(&lock); }

#define LOCKED __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock)
#define PUSH(list, ...) \
    (list = memcpy(malloc(sizeof *list), &(typeof(*list)){__VA_ARGS__, .next = list}, sizeof *list))

static int attribute(CUdevice_attribute name, CUdevice device) {
    int value = 0;
    return cuDeviceGetAttribute(&value, name, device), value;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
    Allocation found = dry_find((void *)address);
    if (found.place != DEVICE || found.backing != OWN) return CUDA_ERROR_INVALID_VALUE;
    Exported *exported = memset(handle, 0, sizeof *handle);
    exported->magic = IPC_MEMORY, exported->process = getpid();
    exported->bus = attribute(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, found.device);
    exported->id = found.id, exported->size = found.size;
    return dry_share(found.start);
}

static void *open_again(const Exported *exported) {
    LOCKED;
    for (Opened *each = opened; each; each = each->next)
        if (each->exported.process == exported->process && each->exported.id == exported->id)
            return each->uses++, each->address;
    return NULL;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags) {
    Exported exported;
    CUdevice device;
    memcpy(&exported, &handle, sizeof exported);
    TRY(cuCtxGetDevice(&device));
    if (exported.magic != IPC_MEMORY) return CUDA_ERROR_INVALID_VALUE;
    if (exported.process == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
    if (exported.bus != attribute(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, device) && !dry_peer_link())
        return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    if ((*address = (CUdeviceptr)open_again(&exported))) return CUDA_SUCCESS;
    TRY(dry_reserve((void **)address, exported.size, GRANULARITY, PEERS, device));
    TRY(dry_share((void *)*address));
    LOCKED;
    PUSH(opened, exported, (void *)*address, 1);
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
    LOCKED;
    for (Opened **link = &opened, *each; (each = *link); link = &each->next) {
        if (each->address != (void *)address) continue;
        if (--each->uses) return CUDA_SUCCESS;
        *link = each->next;
        return free(each), dry_free((void *)address);
    }
    return CUDA_ERROR_INVALID_VALUE;
}

/* A reserved range is already memory, so a mapping is only a record. */
CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    CUdevice device = 0;
    cuCtxGetDevice(&device);
    if (!size || size % getpagesize() || alignment & (alignment - 1))
        return CUDA_ERROR_INVALID_VALUE;
    if (alignment < GRANULARITY) alignment = GRANULARITY;
    return dry_reserve((void **)address, size, alignment, RESERVED, device);
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) { return cuMemFree(address); }

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    GIVE(size, GRANULARITY);
}

/* Gives NULL for what is no handle. */
static Physical *physical_of(CUmemGenericAllocationHandle handle) {
    LOCKED;
    Physical *each = physicals;
    while (each && each != (Physical *)handle) each = each->next;
    return each;
}

static void count(const Physical *physical, int sign) {
    const CUmemLocation *location = &physical->description.properties.location;
    if (physical->is_own && location->type == CU_MEM_LOCATION_TYPE_DEVICE)
        dry_count(location->id, sign * physical->description.size);
}

/* Fabric handles need the IMEX service of a rack of NVLinked machines, which no card here has. */
static CUresult check_types(unsigned long long types) {
    bool is_supported = !(types & ~CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    return is_supported ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

static CUresult create(CUmemGenericAllocationHandle *handle, Description description, bool is_own) {
    if (!description.size || description.size % GRANULARITY) return CUDA_ERROR_INVALID_VALUE;
    LOCKED;
    count(PUSH(physicals, description, is_own, !is_own, 1), 1);
    GIVE(handle, (uintptr_t)physicals);
}

/* Call this with the lock held. */
static void release(Physical *physical) {
    if (--physical->uses) return;
    Physical **link = &physicals;
    while (*link != physical) link = &(*link)->next;
    *link = physical->next;
    count(physical, -1), free(physical);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    CUdevice device;
    if (properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE)
        TRY(cuDeviceGet(&device, properties->location.id));
    TRY(check_types(properties->requestedHandleTypes));
    return create(handle, (Description){PHYSICAL, false, size, *properties}, true);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    if (!physical_of(handle)) return CUDA_ERROR_INVALID_VALUE;
    LOCKED;
    return release((Physical *)handle), CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *properties,
                                                CUmemGenericAllocationHandle handle) {
    Physical *physical = physical_of(handle);
    if (!physical) return CUDA_ERROR_INVALID_VALUE;
    GIVE(properties, physical->description.properties);
}

/* Gives a mapping's address that is not yet marked as shared, or NULL. */
static void *unmarked(const Physical *physical) {
    LOCKED;
    for (Mapping *each = mappings; each; each = each->next) {
        if (each->physical != physical) continue;
        Allocation found = dry_find((void *)each->start);
        if (found.start && !found.is_shared) return found.start;
    }
    return NULL;
}

static CUresult share(Physical *physical) {
    physical->is_shared = true;
    for (void *address; (address = unmarked(physical));) TRY(dry_share(address));
    return CUDA_SUCCESS;
}

/* Gives how many mappings the memory now has. */
static int map(CUdeviceptr start, size_t size, Physical *physical) {
    LOCKED;
    int found = 0;
    physical->uses++;
    for (Mapping *each = PUSH(mappings, start, size, physical); each; each = each->next)
        found += each->physical == physical;
    return found;
}

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
    Allocation range = dry_find((void *)start);
    Physical *physical = physical_of(handle);
    if (!physical || offset + size > physical->description.size || range.backing != RESERVED ||
        (char *)start + size > range.start + range.size)
        return CUDA_ERROR_INVALID_VALUE;
    /* A write at a second address in this process would go as unseen as a peer's. */
    return map(start, size, physical) > 1 || physical->is_shared ? share(physical) : CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
    LOCKED;
    for (Mapping **link = &mappings, *each; (each = *link);)
        if (each->start - start < size) *link = each->next, release(each->physical), free(each);
        else link = &each->next;
    return CUDA_SUCCESS;
}

/* Its `physical` is NULL if nothing is mapped there. */
static Mapping mapping_at(CUdeviceptr address) {
    LOCKED;
    for (Mapping *each = mappings; each; each = each->next)
        if (address - each->start < each->size) return *each;
    return (Mapping){0};
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    Physical *physical = mapping_at((CUdeviceptr)address).physical;
    if (!physical) return CUDA_ERROR_INVALID_VALUE;
    LOCKED;
    physical->uses++;
    GIVE(handle, (uintptr_t)physical);
}

CUresult cuMemGetAddressRange(CUdeviceptr *start, size_t *size, CUdeviceptr address) {
    Allocation found = dry_find((void *)address);
    Mapping range = {(CUdeviceptr)found.start, found.size};
    if (found.backing == RESERVED) range = mapping_at(address);
    if (start) *start = range.start;
    if (size) *size = range.size;
    return range.start ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

unsigned dry_handle_types(const void *address) {
    Physical *physical = mapping_at((CUdeviceptr)address).physical;
    return physical ? physical->description.properties.requestedHandleTypes : 0;
}

CUresult cuMemExportToShareableHandle(void *shareable, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    Physical *physical = physical_of(handle);
    if (!physical || !(type & physical->description.properties.requestedHandleTypes))
        return CUDA_ERROR_INVALID_VALUE;
    TRY(share(physical));
    int file = memfd_create("kbundle-dry-memory", MFD_CLOEXEC);
    if (write(file, &physical->description, sizeof(Description)) != sizeof(Description))
        return close(file), CUDA_ERROR_OPERATING_SYSTEM;
    GIVE((int *)shareable, file);
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *shareable,
                                        CUmemAllocationHandleType type) {
    Description description;
    TRY(check_types(type));
    if (pread((intptr_t)shareable, &description, sizeof description, 0) != sizeof description ||
        description.magic != PHYSICAL)
        return CUDA_ERROR_INVALID_VALUE;
    return create(handle, description, false);
}

static CUresult check_multicast(void) {
    bool is_supported = attribute(CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED, 0);
    return is_supported ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuMulticastGetGranularity(size_t *size, const CUmulticastObjectProp *properties,
                                   CUmulticastGranularity_flags option) {
    return *size = GRANULARITY, check_multicast();
}

CUresult cuMulticastCreate(CUmemGenericAllocationHandle *handle,
                           const CUmulticastObjectProp *properties) {
    TRY(check_multicast() ?: check_types(properties->handleTypes));
    CUmemAllocationProp types = {.requestedHandleTypes = properties->handleTypes};
    return create(handle, (Description){PHYSICAL, true, properties->size, types}, false);
}

/* Whether the handle is of a multicast object that has this many bytes. */
static CUresult check_room(CUmemGenericAllocationHandle handle, size_t bytes) {
    Physical *object = physical_of(handle);
    bool fits = object && object->description.is_multicast && bytes <= object->description.size;
    return fits ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMulticastAddDevice(CUmemGenericAllocationHandle handle, CUdevice device) {
    return check_room(handle, 0) ?: cuDeviceGet(&device, device);
}

CUresult cuMulticastBindMem(CUmemGenericAllocationHandle handle, size_t offset,
                            CUmemGenericAllocationHandle memory, size_t memory_offset, size_t size,
                            unsigned long long flags) {
    Physical *physical = physical_of(memory);
    if (!physical || memory_offset + size > physical->description.size)
        return CUDA_ERROR_INVALID_VALUE;
    return check_room(handle, offset + size) ?: share(physical);
}

CUresult cuMulticastBindAddr(CUmemGenericAllocationHandle handle, size_t offset,
                             CUdeviceptr address, size_t size, unsigned long long flags) {
    return check_room(handle, offset + size) ?: dry_share((void *)address);
}

CUresult cuMulticastUnbind(CUmemGenericAllocationHandle handle, CUdevice device, size_t offset,
                           size_t size) {
    return check_room(handle, offset + size);
}

#if CUDA_VERSION >= 13010
CUresult cuMulticastBindMem_v2(CUmemGenericAllocationHandle handle, CUdevice device, size_t offset,
                               CUmemGenericAllocationHandle memory, size_t memory_offset,
                               size_t size, unsigned long long flags) {
    return cuMulticastBindMem(handle, offset, memory, memory_offset, size, flags);
}

CUresult cuMulticastBindAddr_v2(CUmemGenericAllocationHandle handle, CUdevice device, size_t offset,
                                CUdeviceptr address, size_t size, unsigned long long flags) {
    return cuMulticastBindAddr(handle, offset, address, size, flags);
}
#endif
