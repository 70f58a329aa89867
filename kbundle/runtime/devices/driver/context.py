"""A GPU's primary context, and the resources that live in it."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from cuda.bindings import driver as cu

from kbundle.model.errors import DriverError
from kbundle.runtime.devices.driver.api import call, relaxed_capture_mode


class Owner:
    """Stands for a driver resource, which is released when this is collected."""


class Context:
    def __init__(self, device: Any) -> None:
        self._device = device
        self.forgotten = False

    @cached_property
    def handle(self) -> int:
        return int(call(cu.cuDevicePrimaryCtxRetain, self._device))

    def do(self, function: Any, *args: Any) -> Any:
        """Call a driver function with this context current."""
        with self.current():
            return call(function, *args)

    @contextmanager
    def current(self) -> Iterator[None]:
        current = int(call(cu.cuCtxGetCurrent))
        if current == self.handle:
            yield
        elif not current and int(self._device) == 0:
            # A thread with no context already counts as being on the first GPU, so the context can
            # stay bound.
            call(cu.cuCtxSetCurrent, self.handle)
            yield
        else:
            call(cu.cuCtxPushCurrent, self.handle)
            try:
                yield
            finally:
                cu.cuCtxPopCurrent()

    def in_stream_capture(self, stream: int) -> bool:
        """Whether `stream` is being captured.

        For the legacy stream, it is true while any stream that it would wait for is being captured.
        """
        with self.current():
            status, state = cu.cuStreamIsCapturing(stream)
        return bool(status == cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT or state)

    def owner(self, release: Any, handle: Any) -> Owner:
        """Return an object that calls `release(handle)` in this context when it is collected."""

        def finalize() -> None:
            if not self.forgotten:
                with suppress(DriverError), self.current(), relaxed_capture_mode():
                    release(handle)

        owner = Owner()
        weakref.finalize(owner, finalize).atexit = False
        return owner
