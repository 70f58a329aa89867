"""Ties tensors to their blocks. A block is an attribute of a storage, so all its views share it."""

import ctypes
import mmap
from typing import Any

import numpy
import torch

from kbundle.dryrun import errors
from kbundle.dryrun.imitation.blocks import Block
from kbundle.dryrun.validity import SMALL_STORAGE, Elements

_MAP_NORESERVE = 0x4000
_MAPPED_FROM = 1 << 16

_storage_of = torch._C.TensorBase.untyped_storage
_host_address = torch._C.StorageBase.data_ptr


def storage_of(tensor: Any) -> Any:
    """None for a tensor that has none, such as a sparse one."""
    with torch._C.DisableTorchFunction():
        try:
            return _storage_of(tensor)
        except RuntimeError:
            if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
                return storage_of(torch._C._functorch.get_unwrapped(tensor))
            return None


def block_in(storage: Any) -> Block | None:
    return getattr(storage, "_kbundle_block", None)


def block_of(tensor: Any) -> Block | None:
    return block_in(storage_of(tensor))


def is_cuda(tensor: Any) -> bool:
    block = block_of(tensor)
    return block is not None and block.cuda


def attach(storage: Any, *, cuda: bool, real: bool) -> Block:
    storage._kbundle_block = block = Block(storage.nbytes(), cuda=cuda, real=real)
    return block


def ensure_block(tensor: Any) -> Block:
    storage = storage_of(tensor)
    return block_in(storage) or attach(storage, cuda=False, real=True)


def made_up_storage(size: int, *, cuda: bool) -> Any:
    storage = _zeros(size)
    attach(storage, cuda=cuda, real=False)
    return storage


def _zeros(size: int) -> Any:
    """A storage that, if large, costs neither memory nor commit charge until it is written."""
    storage = torch._C.StorageBase.__new__(torch.UntypedStorage, size * (size < _MAPPED_FROM))
    if size >= _MAPPED_FROM:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return _storage_of(torch.frombuffer(pages, dtype=torch.uint8))
    if size:
        ctypes.memset(_host_address(storage), 0, size)
    return storage


def is_real(tensor: Any) -> bool:
    block = block_of(tensor)
    if block is None or block.real is True:
        return True
    with torch._C.DisableTorchFunction():
        return not tensor.numel() or block.holds(_elements(tensor))


def set_real(tensor: Any, real: bool | Any) -> None:
    """Record a write to the elements of `tensor`. `real` is for all, or an array for each."""
    if (real is True and block_of(tensor) is None) or not tensor.numel():
        return
    ensure_block(tensor).write(_elements(tensor), real)


def real_elements(tensor: Any) -> Any:
    """A NumPy array of the tensor's shape."""
    return ensure_block(tensor).flags(_elements(tensor))


def _elements(tensor: Any) -> Elements:
    return Elements.of(tensor, tensor.storage_offset() * tensor.element_size())


def read(tensor: Any, reader: str) -> None:
    """Make `tensor` fit to be shown to the program: raise if it is made up, or zero what is."""
    if is_real(tensor):
        return
    errors.check_read(reader)
    storage = storage_of(tensor)
    if (block := ensure_block(tensor)).stale:
        content = (ctypes.c_uint8 * block.size).from_address(_host_address(storage))
        numpy.ctypeslib.as_array(content)[numpy.logical_not(block.real)] = 0
        block.stale = False


def note_resize(storage: Any) -> None:
    """Bring the block up to date with a storage that may have changed its size."""
    if (block := block_in(storage)) is None or block.size == (size := storage.nbytes()):
        return
    if block.real is False or not block.size or size > SMALL_STORAGE:
        block.real = False
    else:
        kept = numpy.broadcast_to(block.real, block.size)[:size]
        block.real = numpy.pad(kept, (0, size - len(kept)))
    block.stale = True
    block.resize(size)
