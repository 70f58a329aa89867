"""Handles the launches and copies that come from outside torch's operators, as an extension's."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from kbundle.binaries import elf, fatbin, host_library
from kbundle.binaries.cubin import Cubin, CubinError
from kbundle.compiler.ready.parameters import from_symbol
from kbundle.dryrun import errors
from kbundle.dryrun.libraries import core
from kbundle.dryrun.values import blocks, pointers
from kbundle.dryrun.values.pointers import note_pointer
from kbundle.model.code import Function
from kbundle.runtime.devices.dry import possible_addresses

_handed_out: dict[int, tuple[Function, core.Kernel]] = {}


def install() -> None:
    core.set_hooks(
        refuse=lambda what: errors.refuse(what.decode(errors="replace")),
        write=pointers.note_write,
        upload=pointers.note_upload,
        read=_read,
        launch=note_launch,
        describe=_describe,
        list=_list,
        replay=pointers.note_replay,
        share=blocks.forget,
    )


def _read(address: int, size: int) -> None:
    if not blocks.is_real(address, size):
        errors.check_read("a copy to the host")
        block = blocks.find(address)
        if block and address + size <= block.address + block.size:
            block.clear(block.bytes_at(address, size))
        else:
            core.zero(address, size)


def note_launch(kernel: Any, arguments: Any) -> None:
    """Record that a launched kernel may write through each address among its arguments.

    A parameter is exempt if the kernel's mangled name says that it is const.
    """
    if (function := function_of(kernel.contents)) is None:
        note_pointer(None, False)
    else:
        for word, const in possible_addresses(function, arguments):
            note_pointer(word, const)


def _describe(kernel: Any, resources: Any) -> None:
    """Fill in a kernel's resources. Inductor chooses configs to try by the number of registers."""
    if function := function_of(kernel.contents):
        most = min(function.threads_that_fit, function.max_threads or 1024)
        resources[0] = function.registers, function.static_shared, function.local, most


def _list(whole: Any, symbols: Any, count: Any) -> None:
    found = _symbols(whole.contents.image, whole.contents.size)
    symbols[0], count[0] = ctypes.addressof(found), len(found)


@functools.cache
def _symbols(image: int, size: int) -> "ctypes.Array[ctypes.c_char_p]":
    """Return the names of an image's kernels as a C array, which the cache keeps alive."""
    names = sorted(host_library.kernels(ctypes.string_at(image, size)))
    return (ctypes.c_char_p * len(names))(*(name.encode() for name in names))


def handle_for(function: Function) -> int:
    """Return a `CUfunction` for a launcher that is not kbundle's. It points to a `Kernel`."""
    address = ctypes.addressof(kernel := core.Kernel())
    _handed_out[address] = function, kernel
    return address


def function_of(kernel: core.Kernel) -> Function | None:
    """Return the description of a kernel, or None if its image has only PTX."""
    if known := _handed_out.get(ctypes.addressof(kernel)):
        return known[0]
    return _function(kernel.image, kernel.size, kernel.name.decode())


@functools.cache
def _function(image: int, size: int, symbol: str) -> Function | None:
    with suppress(ValueError, CubinError):
        for cubin in _cubins(ctypes.string_at(image, size)):
            if symbol in cubin.kernels:
                return cubin.function(symbol, from_symbol(symbol, cubin.parameter_slots(symbol)))
    return None


def _cubins(image: bytes) -> Iterator[Cubin]:
    """Yield an image's cubins. Any will do, since parameters have the same sizes on all targets."""
    if image.startswith(elf.MAGIC):
        yield Cubin(image)
    elif image.startswith(fatbin.MAGIC):
        yield from (Cubin(unpack()) for _, unpack in fatbin.cubins(image))
