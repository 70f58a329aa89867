"""Finds out who else can reach a host tensor's memory, without going through torch's operators."""

import gc
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import torch

from kbundle.dryrun.libraries import core

_own: WeakSet[Any] = WeakSet()
"""Storages that cannot be resized, and whose memory is nevertheless known to be torch's own."""
_readers: WeakKeyDictionary[Any, WeakValueDictionary[int, Any]] = WeakKeyDictionary()
"""The living objects that each storage has been lent to."""


def install() -> None:
    # A deserialiser that returns None leaves the storage to the next one.
    torch.serialization.register_package(0, lambda _: None, lambda storage, _: _own.add(storage))


def lend(storage: Any, share: Callable[[], Any], *, permanently: bool) -> Any:
    """Call `share`, and record that its result can read the storage for as long as it lives.

    With `permanently`, the storage counts as shared for the rest of its own life.
    """
    if storage.resizable():
        _own.add(storage)
    result = share()
    reader = storage if permanently else result
    _readers.setdefault(storage, WeakValueDictionary())[id(reader)] = reader
    return result


def has_outside_reader(storage: Any) -> bool:
    """Whether a NumPy array, a buffer or another process shares this storage's memory."""
    return bool(_readers.get(storage)) or _is_borrowed(storage)


def host_storage_at(address: int) -> Any:
    """Return the storage of a host tensor that holds this address, or None.

    This searches all of Python's objects, because torch keeps no list of its storages.
    """
    # These are found even after `gc.freeze`, which servers call.
    for storage in list(_readers):
        if 0 <= address - storage.data_ptr() < storage.nbytes():
            return storage
    with torch._C.DisableTorchFunction():
        for tensor in gc.get_objects():
            if issubclass(type(tensor), torch.Tensor) and has_memory(tensor) and tensor.is_cpu:
                storage = tensor.untyped_storage()
                if 0 <= address - storage.data_ptr() < storage.nbytes():
                    return storage
    return None


def has_memory(tensor: Any) -> bool:
    """Whether a tensor has memory of its own. A subclass that wraps other tensors has none."""
    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        with suppress(RuntimeError):
            return bool(tensor.data_ptr()) and not tensor.is_nested and not tensor.is_meta
    return False


def _is_borrowed(storage: Any) -> bool:
    """Whether a storage's memory belongs to another object, as after `from_numpy`.

    The only sign is that torch cannot resize it. That is also true of memory that torch has lent,
    pinned or loaded from a checkpoint.
    """
    if storage.resizable() or storage in _own:
        return False
    if core.is_allocated(storage.data_ptr()) or _is_private_mapping(storage.data_ptr()):
        _own.add(storage)
    return storage not in _own


def _is_private_mapping(address: int) -> bool:
    """Whether the address is in this process's own copy of a file."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        extent, permissions, _offset, _device, inode, *_ = line.split()
        start, end = (int(bound, 16) for bound in extent.split(b"-"))
        if start <= address < end:
            return permissions.endswith(b"p") and inode != b"0"
    return False
