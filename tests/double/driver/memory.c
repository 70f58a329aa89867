/* Device memory, as host memory that a test can dereference.
 *
 * Each allocation is a mapping of its own, whose pages cost nothing until they are touched. Freeing
 * gives the pages back but keeps the mapping, so that no address is ever handed out twice. */
#include "double.h"

#include <sys/mman.h>

/* An allocation starts this far into its mapping: aligned as the driver promises, and no better. */
enum { ALIGNMENT = 256 };

/* Allocations are sorted by address. Returns how many of them start at or below this one. */
static size_t rank_of(CUdeviceptr address) {
    size_t low = 0, high = driver.allocations.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        const Allocation *allocation = driver.allocations.items[middle];
        if (allocation->address <= address) low = middle + 1;
        else high = middle;
    }
    return low;
}

/* The allocation that holds all of a range, or NULL. */
Allocation *find_allocation(CUdeviceptr address, size_t size) {
    size_t rank = rank_of(address);
    if (!rank) return NULL;
    Allocation *allocation = driver.allocations.items[rank - 1];
    size_t offset = address - allocation->address;
    return offset < allocation->size && size <= allocation->size - offset ? allocation : NULL;
}

CUresult allocate(Context *context, size_t size, Origin origin, Allocation **made) {
    REQUIRE(size <= context->gpu->memory - context->allocated, CUDA_ERROR_OUT_OF_MEMORY);
    char *mapping = mmap(NULL, ALIGNMENT + size, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    REQUIRE(mapping != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
    Allocation *allocation = *made = keep(sizeof *allocation);
    *allocation = (Allocation){(CUdeviceptr)mapping + ALIGNMENT, size, context, origin};
    insert(&driver.allocations, rank_of(allocation->address), allocation);
    if (origin != VARIABLE) context->allocated += size;
    return CUDA_SUCCESS;
}

static void release(Allocation *allocation) {
    madvise((char *)allocation->address - ALIGNMENT, ALIGNMENT + allocation->size, MADV_DONTNEED);
    if (allocation->origin != VARIABLE) allocation->context->allocated -= allocation->size;
    drop(&driver.allocations, allocation);
    append(&driver.freed, allocation);
}

bool was_freed(CUdeviceptr address) {
    if (find_allocation(address, 1)) return false;
    EACH (Allocation, allocation, driver.freed)
        if (address - allocation->address < allocation->size) return true;
    return false;
}

/* Releases a context's memory, a library's variables, or with neither given, everything. */
void release_allocations(const Context *context, const void *library) {
    for (size_t index = driver.allocations.count; index-- > 0;) {
        Allocation *allocation = driver.allocations.items[index];
        if ((!context || allocation->context == context) &&
            (!library || allocation->variable.library == library))
            release(allocation);
    }
}

static CUresult find_freeable(CUdeviceptr address, Allocation **found) {
    Allocation *allocation = *found = find_allocation(address, 1);
    REQUIRE(allocation && allocation->address == address && allocation->origin != VARIABLE,
            CUDA_ERROR_INVALID_VALUE);
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    ENTER_CONTEXT();
    REQUIRE(size, CUDA_ERROR_INVALID_VALUE);
    TRY(check_unsafe_call());
    Allocation *allocation;
    TRY(allocate(context, size, PLAIN, &allocation));
    *address = allocation->address;
    return CUDA_SUCCESS;
}

/* It "may" synchronise: so it blocks behind a hung kernel, but does not count as having waited. */
CUresult cuMemFree(CUdeviceptr address) {
    ENTER_CONTEXT();
    if (!address) return CUDA_SUCCESS;
    Allocation *allocation;
    TRY(find_freeable(address, &allocation));
    TRY(check_unsafe_call());
    block_if(allocation->origin == PLAIN && allocation->context->hung);
    if (allocation->origin == PLAIN) wait_until(allocation->context->clock);
    release(allocation);
    return CUDA_SUCCESS;
}

static CUresult allocate_on(Stream *stream, CUdeviceptr *address, size_t size) {
    TRY(check_implicit_capture(stream));
    *address = 0;
    if (!size) return CUDA_SUCCESS;
    Allocation *allocation;
    Origin origin = stream->capture ? CAPTURED : STREAM_ORDERED;
    TRY(allocate(stream->object.context, size, origin, &allocation));
    *address = allocation->address;
    return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream handle) {
    ENTER_STREAM(handle);
    return allocate_on(stream, address, size);
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t size, CUmemoryPool pool,
                                 CUstream handle) {
    ENTER_STREAM(handle);
    REQUIRE(find(pool, POOL), CUDA_ERROR_INVALID_VALUE);
    return allocate_on(stream, address, size);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle) {
    ENTER_STREAM(handle);
    if (!address) return CUDA_SUCCESS;
    Allocation *allocation;
    TRY(find_freeable(address, &allocation));
    TRY(check_implicit_capture(stream));
    /* A graph may free only a graph's memory, and needs it again at each launch. */
    if (stream->capture) REQUIRE(allocation->origin == CAPTURED, CUDA_ERROR_INVALID_VALUE);
    else release(allocation);
    return CUDA_SUCCESS;
}

/* cuda.core raises its pool's release threshold, which has no effect here. */
CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
    ENTER();
    REQUIRE(find(pool, POOL), CUDA_ERROR_INVALID_VALUE);
    REQUIRE(attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, CUDA_ERROR_NOT_SUPPORTED);
    *(cuuint64_t *)value = UINT64_MAX;
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *available, size_t *total) {
    ENTER_CONTEXT();
    *total = context->gpu->memory;
    *available = *total - context->allocated;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *size, CUdeviceptr address) {
    ENTER_CONTEXT();
    const Allocation *allocation = find_allocation(address, 1);
    REQUIRE(allocation, CUDA_ERROR_NOT_FOUND);
    if (base) *base = allocation->address;
    if (size) *size = allocation->size;
    return CUDA_SUCCESS;
}

/* Memory that the driver does not know has no allocation, and null attributes. */
static CUresult get_attribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    const Allocation *known = find_allocation(address, 1);
#define ATTRIBUTE(name, Type, answer, otherwise)     \
    case CU_POINTER_ATTRIBUTE_##name:                \
        *(Type *)value = known ? answer : otherwise; \
        return CUDA_SUCCESS
    switch (attribute) {
        ATTRIBUTE(CONTEXT, CUcontext, known->context->object.handle, NULL);
        ATTRIBUTE(DEVICE_ORDINAL, int, known->context->device, CU_DEVICE_INVALID);
        ATTRIBUTE(MEMORY_TYPE, unsigned, CU_MEMORYTYPE_DEVICE, 0);
        ATTRIBUTE(DEVICE_POINTER, CUdeviceptr, address, 0);
        ATTRIBUTE(RANGE_START_ADDR, CUdeviceptr, known->address, 0);
        ATTRIBUTE(RANGE_SIZE, size_t, known->size, 0);
        ATTRIBUTE(IS_MANAGED, bool, false, false);
    default: return CUDA_ERROR_NOT_SUPPORTED;
    }
#undef ATTRIBUTE
}

/* Addresses whose highest bit is this one pass for another allocator's, with no memory behind. */
enum { LENT_BIT = 60 };

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    ENTER();
    if (address >> LENT_BIT == 1 && attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) {
        *(CUdeviceptr *)value = address;
        return CUDA_SUCCESS;
    }
    const Allocation *known = find_allocation(address, 1);
    REQUIRE(known, CUDA_ERROR_INVALID_VALUE);
    if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) { /* No GPU has access to a peer. */
        REQUIRE(current_context(), CUDA_ERROR_INVALID_CONTEXT);
        REQUIRE(current_context() == known->context, CUDA_ERROR_INVALID_VALUE);
    }
    return get_attribute(value, attribute, address);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values,
                                CUdeviceptr address) {
    ENTER();
    for (unsigned index = 0; index < count; index++)
        TRY(get_attribute(values[index], attributes[index], address));
    return CUDA_SUCCESS;
}
