"""Real `torch.Tensor`s on `cuda:N`, over the double's memory, from any build of torch."""

import ctypes

import torch
from torch.utils import dlpack

from kbundle.runtime.arguments.dlpack import _capsule_pointer, _Tensor


def tensor_over(array, dtype, view):
    """torch imports a DLPack capsule that names the GPU. `view` is applied before that."""
    memory = (ctypes.c_char * (array.size * array.itemsize)).from_address(array.address)
    memory.owner = array
    capsule = dlpack.to_dlpack(view(torch.frombuffer(memory, dtype=dtype)))
    described = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    described.device_type, described.device_id = 2, array.device
    return dlpack.from_dlpack(capsule)
