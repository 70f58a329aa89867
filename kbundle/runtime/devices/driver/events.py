"""Events, which mark a place in a stream."""

from cuda.bindings import driver as cu

from kbundle.runtime.devices.driver.api import failure, relaxed_capture_mode
from kbundle.runtime.devices.driver.context import Context


class Event:
    def __init__(self, context: Context, *, timed: bool = True) -> None:
        self._context = context
        flags = 0 if timed else cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self._handle = context.do(cu.cuEventCreate, flags)
        self._owner = context.owner(cu.cuEventDestroy, self._handle)

    def record(self, stream: int) -> None:
        self._context.do(cu.cuEventRecord, self._handle, stream)

    def make_stream_wait(self, stream: int) -> None:
        """Make later work on `stream` wait for this event."""
        self._context.do(cu.cuStreamWaitEvent, stream, self._handle, 0)

    def reached(self) -> bool:
        with self._context.current():
            (status,) = cu.cuEventQuery(self._handle)
        if status and status != cu.CUresult.CUDA_ERROR_NOT_READY:
            raise failure(status, "cuEventQuery")
        return not status

    def synchronize(self) -> None:
        with relaxed_capture_mode():
            self._context.do(cu.cuEventSynchronize, self._handle)

    def microseconds_since(self, start: "Event") -> float:
        self.synchronize()
        return 1000 * float(self._context.do(cu.cuEventElapsedTime, start._handle, self._handle))
