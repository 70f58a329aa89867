/* Events. They read their context's clock, in whole ticks. */
#include "double.h"

typedef struct {
    Object object;
    unsigned flags;
    CUstream stream;
    Work *work;       /* Set if it was last recorded for real, */
    Capture *capture; /* or this, if inside a capture. */
    double time;
} Event;

static CUresult find_event(CUevent handle, Event **event) {
    *event = find(handle, EVENT);
    REQUIRE(*event, CUDA_ERROR_INVALID_HANDLE);
    return check_context((*event)->object.context);
}

#define ENTER_EVENT(handle) \
    ENTER();                \
    Event *event;           \
    TRY(find_event(handle, &event))

CUresult cuEventCreate(CUevent *handle, unsigned flags) {
    ENTER_CONTEXT();
    Event *event = create(EVENT, sizeof *event, NULL, context);
    event->flags = flags;
    *handle = event->object.handle;
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent handle) {
    ENTER_EVENT(handle);
    event->object.destroyed = true;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent handle, CUstream stream_handle) {
    ENTER_EVENT(handle);
    Stream *stream;
    TRY(find_stream(stream_handle, &stream));
    REQUIRE(stream->object.context == event->object.context, CUDA_ERROR_INVALID_HANDLE);
    TRY(check_implicit_capture(stream));
    event->stream = stream_handle;
    event->capture = stream->capture;
    event->work = stream->capture ? NULL : enqueue(stream, NULL);
    double now = stream->object.context->clock, tick = driver.timing.tick;
    event->time = tick ? (uint64_t)(now / tick) * tick : now;
    return CUDA_SUCCESS;
}

static CUresult query(const Event *event) {
    if (event->capture) return invalidate(event->capture, CUDA_ERROR_CAPTURED_EVENT);
    TRY(check_unsafe_call());
    REQUIRE(!event->work || !event->work->hung, CUDA_ERROR_NOT_READY);
    finish(event->work);
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent handle) {
    ENTER_EVENT(handle);
    if (event->work && event->work->ends > driver.host_clock) {
        TRY(check_unsafe_call());
        /* Time passes for a program that polls, so that its next query succeeds. */
        wait_until(event->work->ends);
        return CUDA_ERROR_NOT_READY;
    }
    return query(event);
}

CUresult cuEventSynchronize(CUevent handle) {
    ENTER_EVENT(handle);
    CUresult status = query(event);
    block_if(status == CUDA_ERROR_NOT_READY);
    return status;
}

/* An event that nobody has waited for is not ready: on a GPU that would be a race. */
CUresult cuEventElapsedTime(float *milliseconds, CUevent start_handle, CUevent end_handle) {
    ENTER();
    Event *start, *end;
    TRY(find_event(start_handle, &start));
    TRY(find_event(end_handle, &end));
    REQUIRE(!start->capture && !end->capture, CUDA_ERROR_CAPTURED_EVENT);
    REQUIRE(start->work && end->work, CUDA_ERROR_INVALID_HANDLE);
    REQUIRE(start->object.context == end->object.context, CUDA_ERROR_INVALID_HANDLE);
    REQUIRE(!((start->flags | end->flags) & CU_EVENT_DISABLE_TIMING), CUDA_ERROR_INVALID_HANDLE);
    REQUIRE(start->work->finished && end->work->finished, CUDA_ERROR_NOT_READY);
    *milliseconds = (end->time - start->time) / 1000;
    return CUDA_SUCCESS;
}

static CUresult join_capture(Stream *stream, Capture *capture) {
    REQUIRE(!capture->ended, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(stream->object.context == capture->origin->object.context, CUDA_ERROR_NOT_SUPPORTED);
    if (stream == stream->object.context->legacy)
        return invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    if (stream->capture && stream->capture != capture)
        return invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_MERGE);
    stream->capture = capture;
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event_handle, unsigned flags) {
    ENTER_STREAM(handle);
    Event *event;
    TRY(find_event(event_handle, &event));
    TRY(check_implicit_capture(stream));
    if (event->capture) TRY(join_capture(stream, event->capture));
    else if (!event->work) return CUDA_SUCCESS;
    else if (!stream->capture) enqueue(stream, event->work);
    else if (!(flags & CU_EVENT_WAIT_EXTERNAL))
        return invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    append(&driver.waits, keep_copy(&(Wait){handle, event->stream}, sizeof(Wait)));
    return CUDA_SUCCESS;
}
