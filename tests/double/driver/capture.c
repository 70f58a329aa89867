/* Stream capture, and the calls that it forbids. A forbidden call also spoils the capture. */
#include "double.h"

CUresult invalidate(Capture *capture, CUresult error) {
    capture->invalidated = true;
    return error;
}

/* The capture that a use of this stream would wait for, if it is the legacy stream. */
static Capture *implicit_capture(const Stream *stream) {
    if (!driver.captures.count) return NULL;
    EACH (Stream, other, stream->object.context->streams)
        if (other->capture && implicitly_ordered(stream, other)) return other->capture;
    return NULL;
}

CUresult check_implicit_capture(const Stream *stream) {
    Capture *capture = implicit_capture(stream);
    return capture ? invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) : CUDA_SUCCESS;
}

/* For what cuThreadExchangeStreamCaptureMode calls "potentially unsafe": allocating and waiting. */
CUresult check_unsafe_call(void) {
    const Thread *thread = this_thread();
    if (thread->capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_SUCCESS;
    EACH (Capture, capture, driver.captures) {
        bool own = capture->thread == thread->id && capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED;
        bool global = capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                      thread->capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
        if (own || global) return invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
    return CUDA_SUCCESS;
}

void end_capture(Capture *capture) {
    EACH (Stream, stream, capture->origin->object.context->streams)
        if (stream->capture == capture) stream->capture = NULL;
    capture->ended = true;
    drop(&driver.captures, capture);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    ENTER();
    REQUIRE(*mode <= CU_STREAM_CAPTURE_MODE_RELAXED, CUDA_ERROR_INVALID_VALUE);
    CUstreamCaptureMode previous = this_thread()->capture_mode;
    this_thread()->capture_mode = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
    ENTER_STREAM(handle);
    REQUIRE(mode <= CU_STREAM_CAPTURE_MODE_RELAXED, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(stream != stream->object.context->legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    REQUIRE(!stream->capture, CUDA_ERROR_ILLEGAL_STATE);
    Capture capture = {create(GRAPH, sizeof(Graph), NULL, NULL), stream, this_thread()->id, mode};
    stream->capture = keep_copy(&capture, sizeof capture);
    append(&driver.captures, stream->capture);
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph) {
    ENTER_STREAM(handle);
    Capture *capture = stream->capture;
    REQUIRE(capture, CUDA_ERROR_ILLEGAL_STATE);
    REQUIRE(capture->origin == stream, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    REQUIRE(capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED || capture->thread == this_thread()->id,
            CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
    end_capture(capture);
    if (capture->invalidated) release_user_objects(&capture->graph->user_objects);
    *graph = capture->invalidated ? NULL : capture->graph->object.handle;
    return capture->invalidated ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

static CUstreamCaptureStatus status_of(const Stream *stream) {
    if (!stream->capture) return CU_STREAM_CAPTURE_STATUS_NONE;
    return stream->capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                        : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status) {
    *status = CU_STREAM_CAPTURE_STATUS_NONE;
    if (quiet) return CUDA_SUCCESS;
    ENTER_STREAM(handle);
    REQUIRE(!implicit_capture(stream), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    *status = status_of(stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCaptureInfo_v2(CUstream handle, CUstreamCaptureStatus *status, cuuint64_t *id,
                                   CUgraph *graph, const CUgraphNode **dependencies,
                                   size_t *count) {
    ENTER_STREAM(handle);
    REQUIRE(!dependencies && !count, CUDA_ERROR_NOT_SUPPORTED);
    REQUIRE(!implicit_capture(stream), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    if ((*status = status_of(stream)) != CU_STREAM_CAPTURE_STATUS_ACTIVE) return CUDA_SUCCESS;
    if (id) *id = (uintptr_t)stream->capture->graph->object.handle;
    if (graph) *graph = stream->capture->graph->object.handle;
    return CUDA_SUCCESS;
}
