"""Pools idle workspace memory by stream. Each block has an event that marks its last use.

For each range of sizes between two powers of two, a stream keeps no more blocks than it has had in
use at once. Only the most recently used streams keep any.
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

    def synchronize(self) -> None:
        self.last_use.synchronize()


class Pool:
    def __init__(self) -> None:
        self._idle: dict[int, list[PooledBlock]] = {}
        """The idle blocks of each stream. The least recently used stream is first."""
        self._lock = Lock()

    def take(self, size: int, stream: int) -> PooledBlock | None:
        """Remove and return the stream's smallest block that fits, or None.

        If the blocks of similar size are all too small, one is freed to make way for a larger one.
        """
        with self._lock:
            blocks = self._idle.get(stream, [])
            # A much larger block is never given out, since the caller may keep it as a result.
            if not (alike := [b for b in blocks if b.size.bit_length() == size.bit_length()]):
                return None
            fitting = [block for block in alike if block.size >= size]
            blocks.remove(block := min(fitting or alike, key=lambda block: block.size))
        if not fitting:
            return None
        # The same handle need not mean the same stream: a destroyed stream's handle can be reused,
        # and all per-thread streams share one.
        block.last_use.make_stream_wait(stream)
        return block

    def put(self, block: PooledBlock, stream: int) -> None:
        block.last_use.record(stream)
        with self._lock:
            self._idle[stream] = blocks = self._idle.pop(stream, [])
            blocks.append(block)
            if len(self._idle) > STREAMS:
                del self._idle[next(iter(self._idle))]

    def clear(self) -> bool:
        """Free every idle block, and return whether there were any."""
        with self._lock:
            idle, self._idle = self._idle, {}
        return any(idle.values())


def with_headroom(size: int) -> int:
    """Round a size up, so that a size which grows slowly does not allocate every time.

    The step is at most an eighth of the size, but at least 256 bytes.
    """
    step = 1 << max(size.bit_length() - 4, 8)
    return max(-(-size // step), 1) * step
