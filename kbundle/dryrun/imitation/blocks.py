"""What the dry run knows of each storage: its side, its address and which bytes are real.

Addresses are dealt in the order that they are first asked for and never reused, so a program gets
the same ones in every run. Nothing here needs torch.
"""

import threading
import weakref
from bisect import bisect_right
from dataclasses import dataclass
from typing import Any

from kbundle.dryrun.validity import Validity
from kbundle.runtime.devices.dry import DRY_TENSOR_ADDRESSES

_ALIGNMENT = 512


@dataclass
class Usage:
    """Bytes of "cuda" storage."""

    current: int = 0
    peak: int = 0


usage = Usage()
write_logs: list["weakref.WeakSet[Block]"] = []
"""Each collects the blocks that are written while it is in this list."""


class Block(Validity):
    """One storage. A host storage has none until it is pinned or holds a made-up value."""

    def __init__(self, size: int, *, cuda: bool, real: bool) -> None:
        super().__init__(0, real=real)
        self.cuda = cuda
        self.pinned = False
        self._address = 0
        self.resize(size)
        self._log_write()

    def __del__(self, usage: Usage = usage) -> None:
        usage.current -= self._charge()

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled storage brings its attributes along, and must not bring this one.
        return type(None), ()

    @property
    def address(self) -> int:
        if self.size and not self._address:
            self._address = _addresses.assign(self)
        return self._address

    def resize(self, size: int) -> None:
        before = self._charge()
        self.size, self._address = size, 0
        usage.current += self._charge() - before
        usage.peak = max(usage.peak, usage.current)

    def write_all(self, real: bool | Any) -> None:
        super().write_all(real)
        self._log_write()

    def _log_write(self) -> None:
        for log in write_logs:
            log.add(self)

    def _charge(self, alignment: int = _ALIGNMENT) -> int:
        # The defaults, here and in `__del__`, outlive the module's globals at exit.
        return -(-self.size // alignment) * alignment if self.cuda else 0


class _AddressSpace:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._next = DRY_TENSOR_ADDRESSES.start
        self._starts: list[int] = []
        self._blocks: weakref.WeakValueDictionary[int, Block] = weakref.WeakValueDictionary()

    def assign(self, block: Block) -> int:
        with self._lock:
            if len(self._starts) > 2 * len(self._blocks) + 1024:
                self._starts = sorted(self._blocks)
            start = self._next
            self._next += block._charge()
            self._starts.append(start)
            self._blocks[start] = block
        return start

    def find(self, address: int) -> Block | None:
        starts = self._starts
        if not (index := bisect_right(starts, address)):
            return None
        block = self._blocks.get(start := starts[index - 1])
        return block if block and block._address == start > address - block.size else None


_addresses = _AddressSpace()


def note_pointer(address: int, const: bool) -> None:
    """A kernel may write to the storage that holds `address`. If so, all of it is made up."""
    if not const and (block := _addresses.find(address)):
        block.write_all(False)
