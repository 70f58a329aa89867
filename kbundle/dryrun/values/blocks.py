"""Tracks which memory holds real values, by address, so that C's pointers and tensors agree.

Memory with no block is made up on a device, and real on the host. A block ends with its storage,
so whatever torch's allocator hands out again starts afresh.
"""

import ctypes
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import Any

import numpy

from kbundle.dryrun import errors
from kbundle.dryrun.libraries import core
from kbundle.dryrun.validity import SMALL_STORAGE, Elements, Validity
from kbundle.dryrun.values import sharing
from kbundle.system.locks import Lock

on_reaching_host: list[Callable[[], None]] = []
"""Callbacks that run once, before host memory first holds a made-up value."""


class Block(Validity):
    def __init__(self, storage: Any, *, on_host: bool) -> None:
        super().__init__(storage.nbytes(), real=on_host)
        self.address: int = storage.data_ptr()
        self.on_host = on_host
        self._storage = weakref.ref(storage)
        self._is_exposed = False

    def is_current(self) -> bool:
        """Whether the storage is still alive, and has not moved or been resized as FSDP's are."""
        storage = self._storage()
        extent = self.address, self.size
        return storage is not None and (storage.data_ptr(), storage.nbytes()) == extent

    def bytes_at(self, address: int, size: int) -> Elements:
        return Elements(address - self.address, (size,), (1,), 1)

    def write(self, elements: Elements, real: bool | Any, *, settled: bool = False) -> None:
        super().write(elements, real, settled=settled)
        self.note_written(elements, made_up=self.on_host and not numpy.all(real))

    def note_written(self, elements: Elements | None, *, made_up: bool) -> None:
        """Handle the consequences of a write. `elements` are those that may now be stale."""
        if self._is_exposed:
            _exposed.add(self)
        if self.on_host and made_up:
            while on_reaching_host:
                on_reaching_host.pop()()
            # Reads of shared memory cannot be intercepted, so the write counts as a read.
            if sharing.has_outside_reader(self._storage()):
                if elements:
                    self.clear(elements)
                errors.check_read("a NumPy array or other code that shares this tensor's memory")

    def make_up(self, *, surely: bool = False) -> None:
        """Record a write that may have changed any byte of the block, or `surely` changed some."""
        whole = self.bytes_at(self.address, self.size)
        try:
            if surely:
                self.write(whole, False)
            else:
                self.mark_kept()
                self.note_written(whole, made_up=True)
        finally:
            _exposed.discard(self)

    def expose(self) -> None:
        """Record that kernels can find this block's address, so any later launch may write it."""
        self._is_exposed = True
        _exposed.add(self)

    def clear(self, elements: Elements) -> None:
        """Zero the made-up bytes of these elements."""
        self.settle(elements, content(self.address, self.size))


_lock = Lock()
_starts: list[int] = []
_blocks: dict[int, Block] = {}
_swept_at = 0
_exposed: set[Block] = set()
"""The exposed blocks that have been given values since the latest launch."""


def find(address: int) -> Block | None:
    with _lock:
        index = bisect_right(_starts, address)
        block = _blocks[_starts[index - 1]] if index else None
    return block if block and address < block.address + block.size and block.is_current() else None


def add(storage: Any, *, on_host: bool) -> Block:
    """Start tracking a storage, and return its block. That replaces any blocks that it overlaps."""
    global _swept_at
    block = Block(storage, on_host=on_host)
    with _lock:
        if len(_starts) > 2 * _swept_at + 1024:
            _starts[:] = [start for start in _starts if _blocks[start].is_current()]
            for start in _blocks.keys() - _starts:
                _exposed.discard(_blocks.pop(start))
            _swept_at = len(_starts)
        first = bisect_left(_starts, block.address)
        if first and _starts[first - 1] + _blocks[_starts[first - 1]].size > block.address:
            first -= 1
        overlapped = slice(first, bisect_left(_starts, block.address + block.size))
        for start in _starts[overlapped]:
            del _blocks[start]
        _starts[overlapped], _blocks[block.address] = [block.address], block
    return block


def reach(address: int) -> Block | None:
    """Return the block that a kernel finds at an address, on a device or in pinned memory."""
    if (block := find(address)) or not core.pinned_from(address):
        return block
    storage = sharing.host_storage_at(address)
    return None if storage is None else add(storage, on_host=True)


def make_up_exposed() -> None:
    for block in _exposed.copy():
        if block.is_current():
            block.make_up()
        else:
            _exposed.discard(block)


def make_up_devices() -> None:
    with _lock:
        written = [block for block in _blocks.values() if not block.on_host]
    for block in written:
        block.make_up()


def forget(address: int, size: int) -> None:
    """Drop the blocks in this device memory, which leaves it made up."""
    with _lock:
        inside = slice(bisect_left(_starts, address), bisect_left(_starts, address + size))
        for start in _starts[inside]:
            _exposed.discard(_blocks.pop(start))
        del _starts[inside]


def content(address: int, size: int) -> Any:
    """Return the bytes at an address as a NumPy array. Dry device memory is host memory."""
    return numpy.frombuffer(memory_at(address), numpy.uint8, size)


def is_real(address: int, size: int) -> bool:
    """Whether every byte in this range of device memory is real."""
    if not size:
        return True
    block = find(address)
    inside = block and address + size <= block.address + block.size
    return bool(block and inside and block.holds(block.bytes_at(address, size)))


def is_worth_tracking(storage: Any) -> bool:
    """Whether a device storage is small, owns its memory, and is not shared with a peer.

    A storage that does not own its memory, as one from DLPack, may be only a part of another. A
    peer may write to shared memory at any time, so nothing there can be known.
    """
    is_small_and_whole = 0 < storage.nbytes() <= SMALL_STORAGE and storage.resizable()
    return bool(is_small_and_whole and not core.is_shared(storage.data_ptr()))


memory_at: Callable[[int], Any] = (ctypes.c_char * (1 << 46)).from_address
"""Returns a huge buffer that starts at an address. The caller must use only the valid part."""
