"""The values that a kernel computes with, and how NumPy holds each of Triton's types."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy

from kbundle.dryrun.computing.ir import Type

_DTYPES: dict[str, Any] = {
    "i1": numpy.bool_,
    "i8": numpy.int8,
    "i16": numpy.int16,
    "i32": numpy.int32,
    "i64": numpy.int64,
    "f16": numpy.float16,
    "bf16": numpy.float32,
    "f32": numpy.float32,
    "f64": numpy.float64,
}
UNSIGNED: dict[int, Any] = {1: numpy.uint8, 2: numpy.uint16, 4: numpy.uint32, 8: numpy.uint64}


class Value(NamedTuple):
    data: Any
    """A NumPy array or scalar. A made-up element holds the result that zeros as input would
    give."""
    made_up: Any = False
    """Whether the data is made up: a flag for each element, or one flag for all."""
    origin: Any = None
    """For a pointer, an address inside the storage that it came from, or 0 if that is unknown.
    There is an address for each element, or one for all."""

    def rearranged(self, move: Callable[[Any], Any]) -> "Value":
        """Apply `move`, which only reorders an array's elements, to the data, flags and origins."""
        rest = (move(part) if is_array(part) else part for part in self[1:])
        return Value(move(self.data), *rest)

    def spread(self, shape: tuple[int, ...]) -> "Value":
        """Return this value with its data and its flags broadcast to `shape`."""
        data, made_up = (numpy.broadcast_to(part, shape) for part in self[:2])
        return Value(data, made_up, self.origin)


def is_array(part: Any) -> bool:
    return type(part) is numpy.ndarray and part.ndim > 0


def any_of(flags: Any) -> bool:
    """Whether any flag is set. For a single flag, this is much quicker than `numpy.any`."""
    return bool(flags.any() if type(flags) is numpy.ndarray else flags)


def dtype_of(element: str) -> Any:
    """Return the NumPy type that holds a Triton element type.

    An 8-bit float is only ever moved, so it is held as a byte.
    """
    return numpy.uint8 if element.startswith("f8") else _DTYPES[element]


def width_of(element: str) -> int:
    return 2 if element == "bf16" else int(numpy.dtype(dtype_of(element)).itemsize)


def unsigned(data: Any) -> Any:
    return data.view(UNSIGNED[data.itemsize])


def to_bits(data: Any, element: str) -> Any:
    return (unsigned(data) >> 16).astype(numpy.uint16) if element == "bf16" else unsigned(data)


def from_bits(bits: Any, element: str) -> Any:
    if element == "bf16":
        bits = bits.astype(numpy.uint32) << 16
    return bits != 0 if element == "i1" else bits.view(dtype_of(element))


def rounded(data: Any, element: str) -> Any:
    """Round to the nearest floats of this element type, with ties to even."""
    data = data.astype(dtype_of(element))
    if element != "bf16":
        return data
    bits = unsigned(data)
    nearest = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(numpy.float32)
    return numpy.where(numpy.isnan(data), numpy.float32("nan"), nearest)


def unknown(kind: Type) -> Value:
    if kind.is_pointer:
        return Value(numpy.zeros(kind.shape, numpy.int64), True, numpy.int64(0))
    return Value(numpy.zeros(kind.shape, dtype_of(kind.element)), True)
