"""Allocates a GPU's memory, and decides when each allocation is freed or reused."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from cuda.bindings import driver as cu

from kbundle.model.errors import DriverError
from kbundle.runtime.devices.driver.api import failure, relaxed_capture_mode
from kbundle.runtime.devices.driver.context import Context, Owner
from kbundle.runtime.devices.driver.events import Event
from kbundle.runtime.devices.driver.pool import Pool, PooledBlock, with_headroom
from kbundle.runtime.devices.driver.stream_captures import StreamCaptures

Spares = dict[int, list[tuple[int, object]]]
"""The address and owner of each freed allocation that awaits reuse, by size."""


class _Recycling(threading.local):
    spares: Spares | None = None


class GpuMemory:
    def __init__(self, context: Context, name: str) -> None:
        self._context, self._name = context, name
        self._owners: weakref.WeakValueDictionary[int, Owner] = weakref.WeakValueDictionary()
        self._stream_captures, self._pool = StreamCaptures(context), Pool()
        self._recycling = _Recycling()

    def allocate(self, size: int) -> tuple[int, object]:
        if (spares := self._recycling.spares) is None:
            return self._allocate(size)
        address, owner = spares[size].pop() if spares[size] else self._allocate(size)
        loan = Owner()
        weakref.finalize(loan, spares[size].append, (address, owner))
        return address, loan

    def borrow(self, size: int, stream: int) -> PooledBlock | None:
        if self._recycling.spares is not None or self._context.in_stream_capture(stream):
            return None
        if block := self._pool.take(size := with_headroom(size), stream):
            return block
        try:
            address, owner = self._allocate(size)
        except DriverError:
            return None  # There may be room without the headroom.
        return PooledBlock(address, size, owner, Event(self._context, timed=False))

    def give_back(self, block: object, stream: int) -> None:
        assert isinstance(block, PooledBlock)
        if not self._context.in_stream_capture(stream):
            self._pool.put(block, stream)

    def keep_for_graph(self, stream: int, addresses: Iterable[int]) -> None:
        if not self._owners or stream <= 1:
            return
        with self._context.current(), relaxed_capture_mode():
            ranges = [cu.cuMemGetAddressRange(address) for address in addresses if address]
        found = (self._owners.get(int(base)) for status, base, _ in ranges if not status)
        if owners := list(filter(None, found)):
            self._stream_captures.hold(stream, owners)

    def trim(self) -> None:
        self._stream_captures.sweep()
        self._pool.clear()

    @contextmanager
    def recycling(self) -> Iterator[Spares]:
        """Reuse whatever this thread frees, since allocating and freeing would swamp a timing.

        The thread must wait for its work before it allocates again. The value that this yields
        holds the allocations that await reuse.
        """
        spares: Spares = defaultdict(list)
        self._recycling.spares = spares
        try:
            yield spares
        finally:
            self._recycling.spares = None

    def end_of_allocation(self, address: int) -> int:
        base, size = self._context.do(cu.cuMemGetAddressRange, address)
        return int(base) + int(size)

    def _allocate(self, size: int) -> tuple[int, Owner]:
        self._stream_captures.sweep()
        with self._context.current(), relaxed_capture_mode():
            status, address = cu.cuMemAlloc(max(size, 1))
            if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY and self._pool.clear():
                status, address = cu.cuMemAlloc(max(size, 1))
        if status:
            raise failure(status, f"Allocating {size:,} bytes on {self._name}")
        self._owners[int(address)] = owner = self._context.owner(cu.cuMemFree, address)
        return int(address), owner
