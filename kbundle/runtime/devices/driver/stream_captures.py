"""Keeps memory alive for other libraries' graphs, for as long as each graph lives."""

import ctypes
from collections.abc import Collection

from cuda.bindings import driver as cu

from kbundle.runtime.devices.driver.api import call_raw
from kbundle.runtime.devices.driver.callbacks import GraphWatch
from kbundle.runtime.devices.driver.context import Context
from kbundle.system.locks import Lock


class StreamCaptures:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._held: dict[int, tuple[GraphWatch, set[object]]] = {}
        """The watch on each graph and the owners of its memory, by the id of its capture."""
        self._lock = Lock()

    def hold(self, stream: int, owners: Collection[object]) -> None:
        """Keep `owners` alive for as long as the graph that `stream` is being captured into."""
        state, capture, graph = ctypes.c_int(), ctypes.c_uint64(), ctypes.c_void_p()
        results = map(ctypes.byref, (state, capture, graph))
        with self._context.current(), self._lock:
            call_raw("cuStreamGetCaptureInfo", ctypes.c_void_p(stream), *results, None, None)
            if state.value != cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
                return
            if capture.value not in self._held:
                self.sweep()
                self._held[capture.value] = GraphWatch(graph.value or 0), set()
            self._held[capture.value][1].update(owners)

    def sweep(self) -> None:
        """Release the memory of destroyed graphs. A graph's own callback may not call CUDA."""
        with self._lock:
            self._held = {key: held for key, held in self._held.items() if not held[0].gone()}
