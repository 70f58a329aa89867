/* Streams, and which of their work the program is known to have waited for. */
#include "double.h"

#include <unistd.h>

Stream *create_stream(Context *context, unsigned flags) {
    Stream *stream = create(STREAM, sizeof *stream, NULL, context);
    stream->flags = flags;
    append(&context->streams, stream);
    return stream;
}

CUresult find_stream(CUstream handle, Stream **stream) {
    if (handle && handle != CU_STREAM_LEGACY && handle != CU_STREAM_PER_THREAD) {
        *stream = find(handle, STREAM);
        REQUIRE(*stream, CUDA_ERROR_INVALID_HANDLE);
        return check_context((*stream)->object.context);
    }
    Context *context = current_context();
    TRY(check_context(context));
    *stream = context->legacy;
    if (handle == CU_STREAM_PER_THREAD) {
        Stream **own = &this_thread()->streams[context->device];
        if (!*own || !alive(&(*own)->object)) *own = create_stream(context, CU_STREAM_DEFAULT);
        *stream = *own;
    }
    return CUDA_SUCCESS;
}

/* The legacy stream and the blocking streams of a context each wait for the other's earlier work.
 */
bool implicitly_ordered(const Stream *a, const Stream *b) {
    const Stream *legacy = a->object.context->legacy;
    return (a == legacy) != (b == legacy) && !((a->flags | b->flags) & CU_STREAM_NON_BLOCKING);
}

static bool pending(const Work *work) { return work && !work->finished; }

static Work *extend(Stream *stream, Work *awaited) {
    Context *context = stream->object.context;
    if (context->clock < driver.host_clock) context->clock = driver.host_clock;
    Work work = {
        .previous = stream->tail, .awaited = awaited, .ends = context->clock, .hung = context->hung};
    return stream->tail = keep_copy(&work, sizeof work);
}

Work *enqueue(Stream *stream, Work *awaited) {
    EACH (Stream, other, stream->object.context->streams)
        if (implicitly_ordered(stream, other) && pending(other->tail)) extend(stream, other->tail);
    return extend(stream, awaited);
}

void occupy(Work *work, Context *context, double duration) {
    work->ends = context->clock += duration;
}

void wait_until(double time) {
    if (driver.host_clock < time) driver.host_clock = time;
}

static void mark_finished(Work *work, Work **unvisited) {
    if (!pending(work)) return;
    work->finished = true;
    wait_until(work->ends);
    if (work->library) work->library->in_flight--;
    work->next_unvisited = *unvisited;
    *unvisited = work;
}

/* Not recursive: a million launches may precede one wait. */
void finish(Work *last) {
    Work *unvisited = NULL;
    mark_finished(last, &unvisited);
    while (unvisited) {
        Work *work = unvisited;
        unvisited = work->next_unvisited;
        mark_finished(work->previous, &unvisited);
        mark_finished(work->awaited, &unvisited);
    }
}

void finish_context(Context *context) {
    EACH (Stream, stream, context->streams)
        finish(stream->tail);
}

void block_if(bool hung) {
    if (!hung) return;
    unlock();
    for (;;)
        pause();
}

CUresult run(Stream *stream, const Operation *operation) {
    if (operation->kind == LAUNCH) return run_launch(stream, operation);
    Work *work = enqueue(stream, NULL);
    if (!work->hung) run_transfer(operation);
    if (operation->kind == FILL) occupy(work, stream->object.context, driver.timing.fill);
    return CUDA_SUCCESS;
}

CUresult submit(Stream *stream, const Operation *operation) {
    TRY(check_implicit_capture(stream));
    if (!stream->capture) return run(stream, operation);
    REQUIRE(!stream->capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    add_node(stream->capture->graph, operation);
    return CUDA_SUCCESS;
}

/* Only sleeping is played, and in simulated time. */
CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void *argument) {
    ENTER_STREAM(handle);
    TRY(check_implicit_capture(stream));
    REQUIRE((void *)function == (void *)usleep && !stream->capture, CUDA_ERROR_NOT_SUPPORTED);
    occupy(enqueue(stream, NULL), stream->object.context, (uintptr_t)argument);
    return CUDA_SUCCESS;
}

static CUresult open_stream(CUstream *handle, Context *context, unsigned flags) {
    REQUIRE(flags <= CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE);
    *handle = create_stream(context, flags)->object.handle;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *handle, unsigned flags) {
    ENTER_CONTEXT();
    return open_stream(handle, context, flags);
}

CUresult cuStreamCreateWithPriority(CUstream *handle, unsigned flags, int priority) {
    ENTER_CONTEXT();
    return open_stream(handle, context, flags);
}

CUresult cuStreamDestroy(CUstream handle) {
    ENTER_STREAM(handle);
    REQUIRE(handle == stream->object.handle, CUDA_ERROR_INVALID_HANDLE);
    if (stream->capture && stream->capture->origin == stream) end_capture(stream->capture);
    stream->object.destroyed = true;
    /* Its work carries on, so the context must still be able to wait for that. */
    if (!pending(stream->tail)) drop(&stream->object.context->streams, stream);
    return CUDA_SUCCESS;
}

static CUresult query(Stream *stream) {
    if (stream->capture) return invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    TRY(check_implicit_capture(stream));
    TRY(check_unsafe_call());
    REQUIRE(!stream->object.context->hung, CUDA_ERROR_NOT_READY);
    finish(stream == stream->object.context->legacy ? enqueue(stream, NULL) : stream->tail);
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream handle) {
    ENTER_STREAM(handle);
    return query(stream);
}

CUresult cuStreamSynchronize(CUstream handle) {
    ENTER_STREAM(handle);
    CUresult status = query(stream);
    block_if(status == CUDA_ERROR_NOT_READY);
    return status;
}

CUresult cuStreamGetFlags(CUstream handle, unsigned *flags) {
    ENTER_STREAM(handle);
    *flags = stream->flags;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetDevice(CUstream handle, CUdevice *device) {
    ENTER_STREAM(handle);
    *device = stream->object.context->device;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx_v2(CUstream handle, CUcontext *context, CUgreenCtx *green) {
    ENTER_STREAM(handle);
    if (context) *context = stream->object.context->object.handle;
    if (green) *green = NULL;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext *context) {
    return cuStreamGetCtx_v2(handle, context, NULL);
}
