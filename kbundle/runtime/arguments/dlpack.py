"""Reads the description of an array out of a DLPack capsule."""

import ctypes
from typing import Any

from kbundle.runtime.arguments.arrays import Array

CUDA_DEVICE_TYPES = (2, 13)
"""kDLCUDA and kDLCUDAManaged."""
_TYPE_NAMES = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", 6: "bool"}
_TYPE_NAMES |= {10: "float8_e4m3fn", 12: "float8_e5m2"}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def from_dlpack(value: Any, stream: int) -> Array:
    """Return an `Array` over the memory of a DLPack producer, ready for use on `stream`.

    The producer orders its own work before `stream`. The capsule is never marked as consumed, so it
    releases the tensor when it is collected.
    """
    capsule = value.__dlpack__(stream=stream or 1)
    tensor = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    name = _TYPE_NAMES.get(tensor.code, f"dlpack{tensor.code}_{{}}").format(tensor.bits)
    return Array(
        address=(tensor.data or 0) + tensor.byte_offset,
        dtype=name if tensor.lanes == 1 else f"{name}x{tensor.lanes}",
        itemsize=max(tensor.bits * tensor.lanes // 8, 1),
        shape=tuple(tensor.shape[: tensor.ndim]),
        strides=tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None,
        device=tensor.device_id,
        owner=(value, capsule),
    )
