"""Tracks which of a tensor's values are real, and lets CPU kernels reach a CUDA tensor's memory."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch

from kbundle.dryrun import errors
from kbundle.dryrun.libraries import core
from kbundle.dryrun.shapes import Layout
from kbundle.dryrun.validity import Elements
from kbundle.dryrun.values import blocks, pointers
from kbundle.dryrun.values.blocks import Block


def is_real(tensor: Any) -> bool:
    if not (address := tensor.data_ptr()):
        return True
    if (block := blocks.find(address)) is None:
        return _is_in_host_memory(tensor)
    return block.holds(_elements(tensor, block))


def real_elements(tensor: Any) -> Any:
    """Return whether each element is real, as a NumPy array of the tensor's shape."""
    if block := blocks.find(tensor.data_ptr()):
        return block.flags(_elements(tensor, block))
    return numpy.full(tensor.shape, _is_in_host_memory(tensor))


def set_real(tensor: Any, real: bool | Any, *, settled: bool = False) -> None:
    """Record a write to `tensor`. `real` is one flag for all elements, or an array of flags."""
    if not (address := tensor.data_ptr()):
        return
    pointers.note_captured(address)
    block = blocks.find(address)
    if block is None and (tensor.is_cuda or real is not True):
        block = _track(tensor)
    if block:
        block.write(_elements(tensor, block), real, settled=settled)


def set_derived(tensor: Any, real: bool | Any = False) -> None:
    """Record a write of values that are made up, and yet are what follows from reading zeros."""
    set_real(tensor, real, settled=True)


def clear(tensor: Any) -> None:
    """Zero the made-up elements of a tensor."""
    if block := blocks.find(tensor.data_ptr()):
        block.clear(_elements(tensor, block))
    elif not _is_in_host_memory(tensor):
        core.zero(tensor.data_ptr(), Layout.of(tensor).extent * tensor.element_size())


@contextmanager
def as_zeros(operands: Iterable[Any]) -> Iterator[None]:
    """Show an operator zeros for these tensors' made-up elements.

    To be an operand changes no tensor, so a later computed launch still finds the kept values.
    """
    with ExitStack() as restore:
        for tensor in operands:
            if block := blocks.find(tensor.data_ptr()):
                memory = blocks.content(block.address, block.size)
                restore.enter_context(block.settled_for_a_while(_elements(tensor, block), memory))
            else:
                clear(tensor)
        yield


def read(tensor: Any, reader: str) -> None:
    """Prepare a tensor to be shown to the program.

    If any of it is made up, this raises, or zeroes those elements if the workload reads zeros.
    """
    if not is_real(tensor):
        errors.check_read(reader)
        clear(tensor)


def on_host(value: Any) -> Any:
    """Convert an argument for a CPU kernel. A CUDA tensor becomes an alias of the same memory."""
    if isinstance(value, torch.Tensor):
        return _alias(value) if value.is_cuda else value
    if isinstance(value, list | tuple):
        return [on_host(item) for item in value]
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return None if isinstance(value, torch.Generator) else value


def _is_in_host_memory(tensor: Any) -> bool:
    """Whether a tensor's memory is the host's. That includes a device's view of pinned memory."""
    return not tensor.is_cuda or bool(core.pinned_from(tensor.data_ptr()))


def _alias(tensor: Any) -> Any:
    layout = Layout.of(tensor)
    if not (extent := layout.extent):
        return layout.empty("cpu")
    flat = torch.frombuffer(blocks.memory_at(tensor.data_ptr()), dtype=layout.dtype, count=extent)
    alias = flat.as_strided(layout.shape, layout.strides)
    if tensor.is_neg():
        # The imaginary part of a conjugate is the one view that torch negates lazily.
        return -alias
    return alias.conj() if tensor.is_conj() else alias


def _track(tensor: Any) -> Block | None:
    """Start tracking a tensor's storage if that is worthwhile, and return its block.

    Even a made-up tensor gets a block, since a collective may fill it and knows only its address.
    """
    storage = tensor.untyped_storage()
    if tensor.is_cuda and not blocks.is_worth_tracking(storage):
        # It may be a device's view of pinned memory.
        return blocks.reach(tensor.data_ptr())
    return blocks.add(storage, on_host=not tensor.is_cuda)


def _elements(tensor: Any, block: Block) -> Elements:
    return Elements.of(tensor, tensor.data_ptr() - block.address)
