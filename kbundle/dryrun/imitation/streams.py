"""Streams, events and graphs. All work is done by the time that it is issued."""

import itertools
import threading
import weakref
from typing import Any

import torch

from kbundle.dryrun.imitation import blocks
from kbundle.dryrun.imitation.classes import stand_in
from kbundle.dryrun.imitation.device import ignore
from kbundle.dryrun.imitation.placement import names_cuda
from kbundle.dryrun.imitation.tables import MAY_LACK
from kbundle.hooks.patching import patch

_CUDA_TYPE = 1
_ELAPSED_MS = 1.0
# 1 and 2 are CUDA's own names for the legacy and the per-thread stream.
_handles = itertools.count(16, 16)
_pools = itertools.count(1)


class Stream(torch.Stream):  # type: ignore[misc]
    wait_event = wait_stream = synchronize = ignore

    def __new__(
        cls, device: Any = None, priority: int = 0, *, stream_id: int | None = None, **_: Any
    ) -> Any:
        if device is not None and not names_cuda(device):
            raise ValueError(f"Expected a cuda device, but got: {device}")
        handle = next(_handles) if stream_id is None else stream_id
        self = super().__new__(cls, stream_id=handle, device_index=0, device_type=_CUDA_TYPE)
        self.cuda_stream = handle
        self.priority = priority
        self._outer = []
        return self

    @property
    def native_handle(self) -> int:
        return int(self.cuda_stream)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream

    def __enter__(self) -> "Stream":
        self._outer.append(_current.handle)
        _current.handle = self.cuda_stream
        return self

    def __exit__(self, *exception: object) -> None:
        _current.handle = self._outer.pop()

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device=cuda:0 cuda_stream={self.cuda_stream:#x}>"

    def record_event(self, event: Any = None) -> Any:
        return Event() if event is None else event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return bool(blocks.write_logs)


class ExternalStream(Stream):
    def __new__(cls, stream_ptr: int, device: Any = None, **_: Any) -> Any:
        return super().__new__(cls, device, stream_id=stream_ptr)


class Event(torch.Event):  # type: ignore[misc]
    device = torch.device("cuda", 0)
    cuda_event = 0
    record = wait = synchronize = ignore

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(cls, "cpu")

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: Any) -> float:
        return _ELAPSED_MS


class CUDAGraph:
    """Capturing runs the work. A replay runs nothing, so what the graph writes is made up."""

    instantiate = register_generator_state = ignore

    def __init__(self, keep_graph: bool = False, num_rng_states: int = 8) -> None:
        self._pool = _new_pool()
        self.reset()

    def capture_begin(self, pool: Any = None, *args: Any, **kwargs: Any) -> None:
        self._pool = pool or self._pool
        blocks.write_logs.append(self._written)

    def capture_end(self) -> None:
        blocks.write_logs[:] = [log for log in blocks.write_logs if log is not self._written]

    def replay(self) -> None:
        for block in list(self._written):
            if block.cuda:
                block.write_all(False)

    def reset(self) -> None:
        self._written: weakref.WeakSet[blocks.Block] = weakref.WeakSet()

    def pool(self) -> Any:
        return self._pool


class graph:
    """`torch.cuda.graph`, whose own version talks to the driver."""

    default_capture_stream = None

    def __init__(
        self, cuda_graph: CUDAGraph, pool: Any = None, stream: Any = None, *_: Any, **options: Any
    ) -> None:
        self.cuda_graph, self._pool = cuda_graph, pool
        self.capture_stream = stream or _capture_stream

    def __enter__(self) -> None:
        self.capture_stream.__enter__()
        self.cuda_graph.capture_begin(self._pool)

    def __exit__(self, *exception: object) -> None:
        self.cuda_graph.capture_end()
        self.capture_stream.__exit__()


class _Current(threading.local):
    handle = 0


_current = _Current()
_capture_stream = Stream()


def install() -> None:
    for module in (torch.cuda, torch.cuda.streams):
        patch(module, Stream=Stream, ExternalStream=ExternalStream, Event=Event)
    for module in (torch.cuda, torch.cuda.graphs):
        patch(module, CUDAGraph=CUDAGraph, graph=graph, graph_pool_handle=_new_pool)
        patch(module, is_current_stream_capturing=_capture_stream.is_capturing)
    patch(torch, Stream=stand_in(torch.Stream, Stream, default="cuda"))
    patch(torch, Event=stand_in(torch.Event, Event, default="cuda"))
    patch(
        torch._C,
        MAY_LACK,
        _cuda_getCurrentRawStream=lambda index: _current.handle,
        _cuda_getCurrentStream=lambda index: (_current.handle, 0, _CUDA_TYPE),
        _cuda_getDefaultStream=lambda index: (0, 0, _CUDA_TYPE),
        _cuda_getStreamFromExternal=lambda handle, index: (handle, 0, _CUDA_TYPE),
        _cuda_setStream=_set_stream,
        _cuda_isCurrentStreamCapturing=_capture_stream.is_capturing,
        _accelerator_getStream=lambda index: Stream(stream_id=_current.handle),
        _accelerator_setStream=lambda stream: _set_stream(stream.stream_id),
    )


def _set_stream(stream_id: int, **_: Any) -> None:
    _current.handle = stream_id


def _new_pool() -> tuple[int, int]:
    return 0, next(_pools)
