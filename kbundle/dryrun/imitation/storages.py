"""Storages on "cuda", through which torch saves, loads and deep-copies tensors."""

from typing import Any

import torch

from kbundle.dryrun.errors import refuse, refusing
from kbundle.dryrun.imitation import memory
from kbundle.dryrun.imitation.placement import CUDA, names_cuda, placed
from kbundle.hooks.patching import patch

_Base = torch._C.StorageBase


def install() -> None:
    storage = torch.UntypedStorage
    patch(storage, __new__=staticmethod(_new), device=property(_device), data_ptr=_data_ptr)
    patch(storage, resize_=_resize, nbytes=_size, size=_size, copy_=_copy)
    patch(storage, _share_cuda_=refusing('share a "cuda" tensor with another process'))


def _new(cls: type, *args: Any, device: Any = None, **kwargs: Any) -> Any:
    if device is None:
        return _Base.__new__(cls, *args, **kwargs)
    if not names_cuda(device):
        return _Base.__new__(cls, *args, device=device, **kwargs)
    if args and isinstance(args[0], int):
        return memory.made_up_storage(args[0], cuda=True)
    memory.attach(storage := _Base.__new__(cls, *args, **kwargs), cuda=True, real=True)
    return storage


def _device(self: Any) -> Any:
    block = memory.block_in(self)
    return CUDA if block and block.cuda else _Base.device.__get__(self)


def _data_ptr(self: Any) -> Any:
    block = memory.block_in(self)
    return block.address if block and block.cuda else _Base.data_ptr(self)


def _resize(self: Any, size: int) -> Any:
    block = memory.block_in(self)
    if block and block.cuda and not self.resizable():
        # Mapped pages cost nothing, so they stay, and only the block changes its size.
        if size > _Base.nbytes(self):
            refuse("grow a large storage beyond its first size")
        if size != block.size:
            block.resize(size)
            block.write_all(False)
    else:
        _Base.resize_(self, size)
        memory.note_resize(self)
    return self


def _size(self: Any) -> Any:
    block = memory.block_in(self)
    return block.size if block and not self.resizable() else _Base.nbytes(self)


def _copy(self: Any, *args: Any, **kwargs: Any) -> Any:
    return placed(False, _Base.copy_, self, *args, **kwargs)
