"""CUDA graphs of prepared launches."""

from collections.abc import Iterable
from typing import Any

from kbundle.model.errors import ArgumentError
from kbundle.runtime.devices.current import require_reachable, substitutes
from kbundle.runtime.devices.streams import stream_handle
from kbundle.runtime.launch.prepared import Launch, updates
from kbundle.runtime.launch.uncopyable import Uncopyable
from kbundle.runtime.launch.uses import listeners, note_use
from kbundle.system.locks import Lock


class Graph(Uncopyable):
    """A CUDA graph of prepared launches, which run in order for the host cost of one launch.

    Make one with `kbundle.graph`, and call it to replay it. It keeps its launches alive. After
    `launch.update(...)`, the next replay has the new arguments, and nothing is rebuilt.
    """

    def __init__(self, launches: Iterable[Launch]) -> None:
        given = list(launches) if isinstance(launches, Iterable) else []
        if not given or not all(isinstance(launch, Launch) for launch in given):
            raise ArgumentError(
                "graph: the argument is empty, or is not a list of prepared launches.",
                "Pass a list of launches, as `kernel.prepare` makes them.",
            )
        self._launches = given
        if len({launch._call.device for launch in self._launches}) > 1:
            raise ArgumentError("graph: the launches are on several devices.", "Make one for each.")
        self._nodes = [launch for launch in self._launches if not launch._choice.geometry.empty]
        self._seen = updates[0]
        self._calls = [launch._call for launch in self._nodes]
        self._lock = Lock()
        if self._nodes:
            device = self._calls[0].device
            self._device_graph = device.graph([launch._bound.node for launch in self._nodes])
        for launch in self._launches:
            note_use(launch._choice, 0)

    def __call__(self, *, stream: Any = None) -> None:
        """Replay the graph on `stream`, by default the first launch's stream."""
        if self._nodes:
            first = self._calls[0]
            if substitutes:
                require_reachable(first.device)
            handle = first.stream if stream is None else stream_handle(stream)
            if handle > 1 and first.device.in_stream_capture(handle):
                # Launching a graph would invalidate the capture, so its launches are captured one
                # by one.
                for launch in self._nodes:
                    launch._join_graph(handle)
            else:
                # The driver's graph objects are not thread safe.
                with self._lock:
                    if self._seen is not updates[0]:
                        self._follow_updates()
                    self._device_graph.launch(handle)
        if listeners:
            for launch in self._launches:
                note_use(launch._choice, 1)

    def _follow_updates(self) -> None:
        latest = updates[0]
        for index, launch in enumerate(self._nodes):
            if launch._call is not self._calls[index]:
                self._device_graph.update(index)
                self._calls[index] = launch._call
        self._seen = latest


def graph(launches: Iterable[Launch]) -> Graph:
    """Build a CUDA graph that runs prepared launches in the order given.

    The launches come from `Kernel.prepare`, and must be for one GPU. Call the result to replay it.
    """
    return Graph(launches)
