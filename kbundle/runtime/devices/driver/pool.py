"""Workspaces that wait to be used again, each behind an event on the stream that used it last.

Between two powers of two, a stream keeps no more blocks than it has had in use at once. Only
recent streams keep any.
"""

from dataclasses import dataclass

from kbundle.runtime.devices.driver.events import Event
from kbundle.system.locks import Lock

STREAMS = 16


@dataclass(frozen=True, eq=False)
class PooledBlock:
    address: int
    size: int
    owner: object
    last_use: Event

    def settle(self) -> None:
        self.last_use.synchronize()


class Pool:
    def __init__(self) -> None:
        self._idle: dict[int, list[PooledBlock]] = {}
        """By stream, the least recently used first."""
        self._lock = Lock()

    def take(self, size: int, stream: int) -> PooledBlock | None:
        """The smallest that fits. If none does, one is freed to make way for a larger."""
        with self._lock:
            blocks = self._idle.get(stream, [])
            # Never a much larger one, since the caller may keep it for good as a result.
            if not (alike := [b for b in blocks if b.size.bit_length() == size.bit_length()]):
                return None
            fitting = [block for block in alike if block.size >= size]
            blocks.remove(block := min(fitting or alike, key=lambda block: block.size))
        if not fitting:
            return None
        # A new stream may have a destroyed one's handle, and the per-thread streams share one.
        block.last_use.precede(stream)
        return block

    def put(self, block: PooledBlock, stream: int) -> None:
        block.last_use.record(stream)
        with self._lock:
            self._idle[stream] = blocks = self._idle.pop(stream, [])
            blocks.append(block)
            if len(self._idle) > STREAMS:
                del self._idle[next(iter(self._idle))]

    def clear(self) -> bool:
        """Free them all, and return whether there were any."""
        with self._lock:
            idle, self._idle = self._idle, {}
        return any(idle.values())


def with_headroom(size: int) -> int:
    """Up to an eighth more, so that a size which creeps up does not allocate every time."""
    step = 1 << max(size.bit_length() - 4, 8)
    return max(-(-size // step), 1) * step
