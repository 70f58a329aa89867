"""Decides which launches of a Triton kernel are computed, and gives those the dry run's memory."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy
import torch

from kbundle.dryrun.computing.interpreter import Program, TooLarge
from kbundle.dryrun.computing.memory import Memory, Storage
from kbundle.dryrun.libraries import core
from kbundle.dryrun.validity import Validity, is_inexact, is_small
from kbundle.dryrun.values import blocks, pointers, tensors
from kbundle.dryrun.values.blocks import Block
from kbundle.system.locks import Lock

_FLOAT_PROGRAMS = 64
"""The largest grid that is computed for a kernel that writes only floats."""
_TRIES = 3
"""After this many wasted runs, no grid as large as the largest of them is tried again."""
_lock = Lock()


class Computer:
    """Computes the small launches of one compiled kernel, and drops the others."""

    def __init__(self, ir: Callable[[], str]) -> None:
        """`ir` returns the kernel's IR.

        That takes tens of milliseconds, so it is called only for a launch that looks small.
        """
        self._ir = ir
        self._wasted_grids: list[int] = []
        """The sizes of the smallest grids whose runs were wasted."""

    def launch(
        self, grid: Sequence[int], arguments: Sequence[Any], drop: Callable[[], object]
    ) -> None:
        """Make a launch, and compute its results if it is small enough.

        `drop` makes the usual dry launch. `arguments` has a value for each parameter of the IR.
        """
        held = pointers.collect_pointers(drop)
        with torch._C.DisableTorchFunction():
            if self._is_worth_trying(math.prod(grid), arguments) and self._run(grid, arguments):
                return
            inputs = self._inputs(arguments)
        for address, const in held:
            pointers.note_pointer(address, const or address in inputs, is_output=True)

    @cached_property
    def _program(self) -> Program | None:
        # A kernel whose IR is not understood is dropped, since another Triton may print other IR.
        with suppress(Exception):
            return Program(self._ir())
        return None

    def _is_worth_trying(self, count: int, arguments: Sequence[Any]) -> bool:
        if "_program" in vars(self) and (
            self._program is None or self._program.is_too_large(count)
        ):
            return False
        if core.capture.value or (
            len(self._wasted_grids) == _TRIES and count >= self._wasted_grids[-1]
        ):
            return False
        given = {n: found for n, a in enumerate(arguments) if (found := _tensor(a)) is not None}
        floats = {n for n, tensor in given.items() if is_inexact(tensor.dtype)}
        integers = {n for n in given.keys() - floats if _is_tracked(given[n].data_ptr())}
        is_tiny = count <= _FLOAT_PROGRAMS and all(
            is_small(given[n].shape, given[n].dtype) for n in floats
        )
        program = self._program if integers or is_tiny else None
        if not program or len(program.parameters) != len(arguments):
            return False
        if integers & program.written or program.writes_by_table:
            return True
        inputs = (tensor for n, tensor in given.items() if n not in program.written)
        return is_tiny and bool(floats & program.written) and all(map(tensors.is_real, inputs))

    def _run(self, grid: Sequence[int], arguments: Sequence[Any]) -> bool:
        assert self._program is not None
        given = [tensor for tensor in map(_tensor, arguments) if tensor is not None]
        memory = Memory(partial(_storage_at, [tensor.untyped_storage() for tensor in given]))
        try:
            with _lock:
                self._program.run(grid, [_number(argument) for argument in arguments], memory)
        except TooLarge:
            self._note_wasted_run(grid)
            return False
        except Exception:
            return False
        written = list(memory.written.values())
        kinds = {self._program.parameters[n].element[0] for n in self._program.written}
        if kinds and "i" not in kinds and written and not any(s.got_real for s in written):
            self._note_wasted_run(grid)
        for storage in written:
            _expose_stored(storage)
        for storage in written:
            if isinstance(storage.validity, Block):
                storage.validity.note_written(None, made_up=storage.got_made_up)
        return True

    def _inputs(self, arguments: Sequence[Any]) -> set[int]:
        """Return the addresses that the kernel only reads, or none if its IR is not parsed yet."""
        program = vars(self).get("_program")
        if not program or len(program.parameters) != len(arguments):
            return set()
        places = (n for n, kind in enumerate(program.parameters) if kind.is_pointer)
        inputs = {_number(arguments[n]) for n in places}
        return inputs - {_number(arguments[n]) for n in program.written}

    def _note_wasted_run(self, grid: Sequence[int]) -> None:
        self._wasted_grids = sorted([*self._wasted_grids, math.prod(grid)])[:_TRIES]


def _tensor(argument: Any) -> Any:
    """Return the tensor that an argument is, or that Triton's `reinterpret` wraps, or else None."""
    found = argument if isinstance(argument, torch.Tensor) else getattr(argument, "base", None)
    return found if isinstance(found, torch.Tensor) else None


def _number(argument: Any) -> Any:
    return argument.data_ptr() if hasattr(argument, "data_ptr") else argument or 0


def _is_tracked(address: int) -> bool:
    return bool(blocks.find(address) or core.pinned_from(address))


def _storage_at(given: list[Any], address: int, writing: bool) -> Storage | None:
    """Return the storage that a kernel finds at an address, or None.

    `given` are the storages of the launch's arguments.
    """
    block, pinned = blocks.find(address), core.pinned_from(address)
    own = next((s for s in given if 0 <= address - s.data_ptr() < s.nbytes()), None)
    if pinned and not block:
        if own is not None and not writing:
            start, size = own.data_ptr(), own.nbytes()
            return Storage(start, size, blocks.content(start, size), Validity(size, real=True))
        is_owner = own is not None and own.device.type == "cpu"
        block = blocks.add(own, on_host=True) if is_owner else blocks.reach(address)
    if block and (pinned or not block.on_host):
        return Storage(block.address, block.size, blocks.content(block.address, block.size), block)
    if block or pinned or not core.is_allocated(address):
        return None
    # A storage that is too large to be tracked is never touched, so its bounds may stay unknown.
    return (
        Storage(address, 1, is_bounded=False)
        if own is None
        else Storage(own.data_ptr(), own.nbytes())
    )


def _expose_stored(storage: Storage) -> None:
    """Expose any address that a launch wrote to this storage, since later kernels can find it."""
    if storage.overwritten:
        words = storage.elements(8)
        places = numpy.concatenate([p * bits.itemsize // 8 for p, bits, _ in storage.overwritten])
        pointers.expose(words[places[places < len(words)]])
