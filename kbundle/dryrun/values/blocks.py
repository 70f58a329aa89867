"""What is known of the values in memory, by address, so that C's pointers and tensors agree.

Memory with no block is made up on a device, and real on the host. A block ends with its storage,
so whatever torch's allocator hands out again starts afresh.
"""

import ctypes
import weakref
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy

from kbundle.dryrun.libraries import core
from kbundle.dryrun.validity import SMALL_STORAGE, Elements, Validity
from kbundle.system.locks import Lock


class Block(Validity):
    def __init__(self, storage: Any, *, on_host: bool) -> None:
        super().__init__(storage.nbytes(), real=on_host)
        self.address: int = storage.data_ptr()
        self.on_host, self.stale = on_host, True
        self._storage = weakref.ref(storage)

    def is_current(self) -> bool:
        """A storage may also be resized, as FSDP's are."""
        storage = self._storage()
        extent = self.address, self.size
        return storage is not None and (storage.data_ptr(), storage.nbytes()) == extent

    def bytes_at(self, address: int, size: int) -> Elements:
        return Elements(address - self.address, (size,), (1,), 1)

    def clear(self) -> None:
        """Zero what is made up."""
        if self.stale and self.real is False:
            core.zero(self.address, self.size)
        elif self.stale and self.real is not True:
            content(self.address, self.size)[~self.real] = 0
        self.stale = False


_lock = Lock()
_starts: list[int] = []
_blocks: dict[int, Block] = {}
_swept_at = 0
_captured: defaultdict[int, set[int | None]] = defaultdict(set)
"""Where each stream capture's graph writes."""


def find(address: int) -> Block | None:
    with _lock:
        index = bisect_right(_starts, address)
        block = _blocks[_starts[index - 1]] if index else None
    return block if block and address < block.address + block.size and block.is_current() else None


def add(storage: Any, *, on_host: bool) -> Block:
    """It takes the place of any blocks that it overlaps."""
    global _swept_at
    block = Block(storage, on_host=on_host)
    with _lock:
        if len(_starts) > 2 * _swept_at + 1024:
            _starts[:] = [start for start in _starts if _blocks[start].is_current()]
            for start in _blocks.keys() - _starts:
                del _blocks[start]
            _swept_at = len(_starts)
        first = bisect_left(_starts, block.address)
        if first and _starts[first - 1] + _blocks[_starts[first - 1]].size > block.address:
            first -= 1
        overlapped = slice(first, bisect_left(_starts, block.address + block.size))
        for start in _starts[overlapped]:
            del _blocks[start]
        _starts[overlapped], _blocks[block.address] = [block.address], block
    return block


def note_write(address: int | None) -> None:
    """A kernel wrote through this pointer, so all of its storage is made up. None is anywhere."""
    note_captured(address)
    if address is None:
        with _lock:
            written = [block for block in _blocks.values() if not block.on_host]
    else:
        written = [block] if (block := find(address)) else []
    for block in written:
        block.write_all(False)
        block.stale = True


def note_captured(address: int | None) -> None:
    if capture := core.capture.value:
        _captured[capture].add(address)


def note_replay(capture: int) -> None:
    for address in list(_captured[capture]):
        note_write(address)


def content(address: int, size: int) -> Any:
    """The bytes there, as a NumPy array. A dry run's device memory is the host's."""
    return numpy.frombuffer(memory_at(address), numpy.uint8, size)


def is_real(address: int, size: int) -> bool:
    """Of device memory."""
    if not size:
        return True
    block = find(address)
    inside = block and address + size <= block.address + block.size
    return bool(block and inside and block.holds(block.bytes_at(address, size)))


def is_worth_tracking(storage: Any) -> bool:
    """One that does not own its memory, as from DLPack, may be only a part of some other."""
    return bool(0 < storage.nbytes() <= SMALL_STORAGE and storage.resizable())


memory_at: Callable[[int], Any] = (ctypes.c_char * (1 << 46)).from_address
"""A buffer that starts at an address, and of which the caller takes as much as is there."""
