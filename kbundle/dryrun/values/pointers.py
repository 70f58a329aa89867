"""Decides which memory a dropped kernel may have written.

A kernel writes through the addresses in its arguments, and through any that it finds in memory. An
address can only get into a device's memory from the host, so it is looked for on the way there, and
its storage is then *exposed*: every later launch counts as writing to it.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy
import torch

from kbundle.dryrun import errors
from kbundle.dryrun.libraries import core
from kbundle.dryrun.validity import SMALL_STORAGE, Elements, is_inexact, is_small
from kbundle.dryrun.values import blocks

_captured: defaultdict[int, set[tuple[int | None, bool]]] = defaultdict(set)
"""The pointers that each stream capture's graph uses, and whether each is const."""


class _ThisThread(threading.local):
    held: list[tuple[int | None, bool]] | None = None


_this_thread = _ThisThread()


def collect_pointers(launch: Callable[[], object]) -> list[tuple[int | None, bool]]:
    """Make a launch, and return its arguments for `note_pointer` instead of recording them."""
    held: list[tuple[int | None, bool]] = []
    outer, _this_thread.held = _this_thread.held, held
    try:
        launch()
    finally:
        _this_thread.held = outer
    return held


def note_pointer(address: int | None, const: bool, *, is_output: bool = False) -> None:
    """Record that a kernel was given this address, which may be just a number.

    None stands for any address. `is_output` says that the kernel's code is known to store through
    the address. It is ignored if `const` is true.
    """
    if _this_thread.held is not None:
        _this_thread.held.append((address, const))
        return
    note_captured(address, const)
    if address and (size := core.pinned_from(address)):
        note_upload(address, size)
    blocks.make_up_exposed()
    if not const:
        _make_up(address, surely=is_output)


def note_write(address: int | None) -> None:
    """Record that a copy or a library wrote through this pointer. None stands for any address."""
    note_captured(address)
    if address is None:
        blocks.make_up_exposed()
    _make_up(address)


def note_captured(address: int | None, const: bool = False) -> None:
    if capture := core.capture.value:
        _captured[capture].add((address, const))


def note_replay(capture: int) -> None:
    for address, const in list(_captured[capture]):
        note_pointer(address, const)


def note_upload(address: int, size: int) -> None:
    """Record that the device can see these host bytes, and expose the addresses among them.

    The type of the bytes is unknown, so only the first `SMALL_STORAGE` of them are searched.
    """
    note_captured(address, const=True)
    expose(_words_at(address, min(size, SMALL_STORAGE)))


def note_operands(operands: Iterable[Any], *, on_device: bool) -> None:
    """Expose the addresses among the operands of a result that is on a device, or is made up."""
    for operand in operands:
        if type(operand) is int and core.lowest.value <= operand < core.highest.value:
            expose(numpy.array([operand], numpy.uint64))
        elif isinstance(operand, torch.Tensor) and operand.is_cpu and not is_inexact(operand.dtype):
            _expose_listed(operand, on_device)


def _words_at(address: int, size: int) -> Any:
    return blocks.content(address, size // 8 * 8).view(numpy.uint64)


def _expose_listed(table: Any, on_device: bool) -> None:
    """Expose the addresses that a host tensor of integers holds.

    Narrow integers may be the bytes of a struct. A large tensor of them is quantised weights, and
    is not searched.
    """
    if not (address := table.data_ptr()):
        return
    note_captured(address, const=True)
    small = is_small(table.shape, table.dtype)
    if table.element_size() == 8 and (small or on_device):
        memory = numpy.frombuffer(blocks.memory_at(address), numpy.uint8)
        expose(Elements.of(table, 0).within(memory).view(numpy.uint64))
    elif small and table.is_contiguous():
        expose(_words_at(address, table.nbytes))


def expose(words: Any) -> None:
    """Expose each storage whose address is among these 64-bit words, which kernels can read."""
    addresses = words[(words >= core.lowest.value) & (words < core.highest.value)]
    done_until = 0
    for address in sorted(set(addresses.tolist())):
        if address < done_until:
            continue
        block, pinned = blocks.reach(address), core.pinned_from(address)
        done_until = block.address + block.size if block else address + pinned
        # A kernel cannot reach the rest of the host's memory.
        if block and (pinned or not block.on_host):
            block.expose()


def _make_up(address: int | None, *, surely: bool = True) -> None:
    """Mark the whole storage at an address as made up, since a write may change any of it."""
    if address is None:
        blocks.make_up_devices()
    elif block := blocks.reach(address):
        block.make_up(surely=surely)
    elif core.pinned_from(address):
        errors.check_read("the owner of the pinned memory that this kernel writes")
