"""What reaches the stand-ins from outside torch's operators: an extension's launches and copies."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy

from kbundle.binaries import elf, fatbin
from kbundle.binaries.cubin import Cubin, CubinError
from kbundle.compiler.ready.parameters import from_symbol
from kbundle.dryrun import errors
from kbundle.dryrun.libraries import core
from kbundle.dryrun.values import blocks
from kbundle.model.code import Function

_LARGEST_TABLE = 1 << 16
"""Bytes. A real tensor up to this size may be a table of the addresses that a kernel writes."""


def install() -> None:
    core.set_hooks(
        refuse=lambda what: errors.refuse(what.decode(errors="replace")),
        write=blocks.note_write,
        read=_read,
        launch=note_launch,
        describe=_describe,
        replay=blocks.note_replay,
    )


def _read(address: int, size: int) -> None:
    if not blocks.is_real(address, size):
        errors.check_read("a copy to the host")
        if block := blocks.find(address):
            block.clear()
        else:
            core.zero(address, size)


def note_launch(kernel: Any, arguments: Any) -> None:
    """It writes through every pointer that its name does not say is const, a struct's too."""
    if (function := function_of(kernel.contents)) is None:
        blocks.note_write(None)
        return
    for parameter, value in zip(function.parameters, arguments, strict=False):
        for address in _addresses_in(value, parameter.size) if parameter.kind != "scalar" else ():
            note_pointer(address, parameter.const)


def note_pointer(address: int, const: bool) -> None:
    """A kernel was given this. Even if it is const, it may lead to a table of other pointers."""
    block = blocks.find(address)
    if block and block.real is True and block.size <= _LARGEST_TABLE:
        for listed in _addresses_in(block.address, block.size):
            blocks.note_write(listed)
    if not const:
        blocks.note_write(address)


def _addresses_in(start: int, size: int) -> list[int]:
    words = blocks.content(start, size // 8 * 8).view(numpy.uint64)
    addresses: list[int] = words[(words >= 1 << 32) & (words < 1 << 48)].tolist()
    return addresses


def _describe(kernel: Any, resources: Any) -> None:
    """Inductor chooses what to try by a kernel's registers."""
    if function := function_of(kernel.contents):
        most = min(function.threads_that_fit, function.max_threads or 1024)
        resources[0] = function.registers, function.static_shared, function.local, most


def function_of(kernel: core.Kernel) -> Function | None:
    """None if there is only PTX."""
    return _function(kernel.image, kernel.size, kernel.name.decode())


@functools.cache
def _function(image: int, size: int, symbol: str) -> Function | None:
    with suppress(ValueError, CubinError):
        for cubin in _cubins(ctypes.string_at(image, size)):
            if symbol in cubin.kernels:
                return cubin.function(symbol, from_symbol(symbol, cubin.parameter_slots(symbol)))
    return None


def _cubins(image: bytes) -> Iterator[Cubin]:
    """Parameters have the same sizes on every target, so any will do."""
    if image.startswith(elf.MAGIC):
        yield Cubin(image)
    elif image.startswith(fatbin.MAGIC):
        yield from (Cubin(unpack()) for _, unpack in fatbin.cubins(image))
