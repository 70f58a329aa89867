/* Copies and fills. Those without a stream use the legacy one. */
#include "double.h"

#include <sys/mman.h>
#include <unistd.h>

enum { LARGE_FILL = 1 << 20 };

/* Dropping whole pages zeroes them for next to nothing, which makes flushing an L2 cache cheap. */
static void zero_large(char *start, size_t size) {
    size_t page = sysconf(_SC_PAGESIZE);
    size_t head = -(uintptr_t)start % page, tail = (size - head) % page;
    memset(start, 0, head);
    madvise(start + head, size - head - tail, MADV_DONTNEED);
    memset(start + size - tail, 0, tail);
}

static void repeat(char *start, size_t size, uint32_t pattern) {
    for (size_t at = 0; at < size; at += sizeof pattern)
        memcpy(start + at, &pattern, sizeof pattern);
}

void run_transfer(const Operation *operation) {
    char *destination = operation->destination;
    size_t size = operation->size;
    uint32_t pattern = operation->pattern;
    if (operation->kind == COPY) memmove(destination, operation->source, size);
    else if (pattern == 0 && size >= LARGE_FILL) zero_large(destination, size);
    else if (pattern == (pattern & 0xff) * 0x01010101) memset(destination, pattern & 0xff, size);
    else repeat(destination, size, pattern);
}

static CUresult check_device_range(CUdeviceptr address, size_t size) {
    return !size || find_allocation(address, size) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static CUresult copy(Stream *stream, void *destination, const void *source, size_t size) {
    if (!size) return CUDA_SUCCESS;
    REQUIRE(destination && source, CUDA_ERROR_INVALID_VALUE);
    Operation operation = {
        .kind = COPY, .destination = destination, .source = source, .size = size};
    return submit(stream, &operation);
}

static CUresult upload(Stream *stream, CUdeviceptr destination, const void *source, size_t size) {
    TRY(check_device_range(destination, size));
    return copy(stream, (void *)destination, source, size);
}

/* A copy to pageable memory returns only when it is done, even the Async one. */
static CUresult download(Stream *stream, void *destination, CUdeviceptr source, size_t size) {
    TRY(check_device_range(source, size));
    block_if(stream->object.context->hung && !stream->capture);
    return copy(stream, destination, (void *)source, size);
}

static CUresult duplicate(Stream *stream, CUdeviceptr destination, CUdeviceptr source,
                          size_t size) {
    TRY(check_device_range(source, size));
    return upload(stream, destination, (void *)source, size);
}

static CUresult fill(Stream *stream, CUdeviceptr start, uint32_t pattern, size_t count,
                     size_t width) {
    REQUIRE(start % width == 0 && count <= SIZE_MAX / width, CUDA_ERROR_INVALID_VALUE);
    TRY(check_device_range(start, count * width));
    Operation operation = {
        .kind = FILL, .destination = (char *)start, .size = count * width, .pattern = pattern};
    return count ? submit(stream, &operation) : CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr destination, const void *source, size_t size) {
    ENTER_STREAM(NULL);
    TRY(upload(stream, destination, source, size));
    block_if(stream->object.context->hung);
    finish(stream->tail);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void *destination, CUdeviceptr source, size_t size) {
    ENTER_STREAM(NULL);
    TRY(download(stream, destination, source, size));
    finish(stream->tail);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoD(CUdeviceptr destination, CUdeviceptr source, size_t size) {
    ENTER_STREAM(NULL);
    return duplicate(stream, destination, source, size);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr destination, const void *source, size_t size,
                           CUstream handle) {
    ENTER_STREAM(handle);
    return upload(stream, destination, source, size);
}

CUresult cuMemcpyDtoHAsync(void *destination, CUdeviceptr source, size_t size, CUstream handle) {
    ENTER_STREAM(handle);
    return download(stream, destination, source, size);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr destination, CUdeviceptr source, size_t size,
                           CUstream handle) {
    ENTER_STREAM(handle);
    return duplicate(stream, destination, source, size);
}

CUresult cuMemsetD8(CUdeviceptr start, unsigned char value, size_t count) {
    ENTER_STREAM(NULL);
    return fill(stream, start, value * 0x01010101u, count, sizeof value);
}

CUresult cuMemsetD32(CUdeviceptr start, unsigned value, size_t count) {
    ENTER_STREAM(NULL);
    return fill(stream, start, value, count, sizeof value);
}

CUresult cuMemsetD8Async(CUdeviceptr start, unsigned char value, size_t count, CUstream handle) {
    ENTER_STREAM(handle);
    return fill(stream, start, value * 0x01010101u, count, sizeof value);
}

CUresult cuMemsetD32Async(CUdeviceptr start, unsigned value, size_t count, CUstream handle) {
    ENTER_STREAM(handle);
    return fill(stream, start, value, count, sizeof value);
}
