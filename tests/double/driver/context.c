/* Primary contexts, and each thread's stack of them. */
#include "double.h"

Context *current_context(void) {
    Thread *thread = this_thread();
    return thread->depth ? thread->stack[thread->depth - 1] : NULL;
}

CUresult check_context(const Context *context) {
    REQUIRE(context, CUDA_ERROR_INVALID_CONTEXT);
    REQUIRE(context->retains, CUDA_ERROR_CONTEXT_IS_DESTROYED);
    REQUIRE(!context->faulted, CUDA_ERROR_ILLEGAL_ADDRESS);
    return CUDA_SUCCESS;
}

static Context *primary_context(CUdevice device) {
    if (!driver.contexts[device]) {
        Context *context = driver.contexts[device] = create(CONTEXT, sizeof *context, NULL, NULL);
        context->device = device;
        context->gpu = &driver.gpus[device];
        context->pool = create(POOL, sizeof(Object), NULL, NULL);
    }
    return driver.contexts[device];
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *handle, CUdevice device) {
    ENTER();
    TRY(check_device(device));
    Context *context = primary_context(device);
    if (context->retains++ == 0) context->legacy = create_stream(context, CU_STREAM_DEFAULT);
    *handle = context->object.handle;
    return CUDA_SUCCESS;
}

/* The last release destroys all that the context holds. A fault outlives it, as it does the
 * driver's: only a new process clears one. */
CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    ENTER();
    TRY(check_device(device));
    Context *context = primary_context(device);
    REQUIRE(context->retains, CUDA_ERROR_INVALID_CONTEXT);
    if (--context->retains) return CUDA_SUCCESS;
    finish_context(context);
    release_allocations(context, NULL);
    EACH (Stream, stream, context->streams)
        if (stream->capture) end_capture(stream->capture);
    context->streams.count = 0;
    EACH (Object, object, driver.objects)
        object->destroyed |= object->context == context;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    ENTER();
    TRY(check_device(device));
    *flags = 0;
    *active = primary_context(device)->retains > 0;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetMemPool(CUmemoryPool *pool, CUdevice device) {
    ENTER();
    TRY(check_device(device));
    *pool = primary_context(device)->pool->handle;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *handle) {
    ENTER();
    Context *context = current_context();
    *handle = context ? context->object.handle : NULL;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext handle) {
    ENTER();
    Thread *thread = this_thread();
    Context *context = find(handle, CONTEXT);
    REQUIRE(context || !handle, CUDA_ERROR_INVALID_CONTEXT);
    if (thread->depth) thread->depth--;
    if (context) thread->stack[thread->depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext handle) {
    ENTER();
    Thread *thread = this_thread();
    Context *context = find(handle, CONTEXT);
    REQUIRE(context, CUDA_ERROR_INVALID_CONTEXT);
    REQUIRE(thread->depth < MAX_CONTEXT_DEPTH, CUDA_ERROR_OUT_OF_MEMORY);
    thread->stack[thread->depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *handle) {
    ENTER();
    Context *context = current_context();
    REQUIRE(context, CUDA_ERROR_INVALID_CONTEXT);
    if (handle) *handle = context->object.handle;
    this_thread()->depth--;
    return CUDA_SUCCESS;
}

static Context *given_or_current(CUcontext handle) {
    return handle ? find(handle, CONTEXT) : current_context();
}

CUresult cuCtxGetDevice_v2(CUdevice *device, CUcontext handle) {
    ENTER();
    Context *context = given_or_current(handle);
    REQUIRE(context, CUDA_ERROR_INVALID_CONTEXT);
    *device = context->device;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) { return cuCtxGetDevice_v2(device, NULL); }

CUresult cuCtxSynchronize_v2(CUcontext handle) {
    ENTER();
    Context *context = given_or_current(handle);
    TRY(check_context(context));
    EACH (Stream, stream, context->streams)
        if (stream->capture)
            return invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    block_if(context->hung);
    finish_context(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) { return cuCtxSynchronize_v2(NULL); }

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    ENTER_CONTEXT();
    if (least) *least = 0;
    if (greatest) *greatest = 0;
    return CUDA_SUCCESS;
}

/* Triton links against these two, to size the buffer for printf. */
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) {
    ENTER_CONTEXT();
    REQUIRE(limit == CU_LIMIT_PRINTF_FIFO_SIZE, CUDA_ERROR_UNSUPPORTED_LIMIT);
    *value = context->printf_buffer ?: 1 << 20;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetLimit(CUlimit limit, size_t value) {
    ENTER_CONTEXT();
    REQUIRE(limit == CU_LIMIT_PRINTF_FIFO_SIZE, CUDA_ERROR_UNSUPPORTED_LIMIT);
    context->printf_buffer = value;
    return CUDA_SUCCESS;
}
