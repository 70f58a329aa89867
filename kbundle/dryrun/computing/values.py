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
    """A NumPy array or scalar. Where it is made up, it holds what zeros would give."""
    made_up: Any = False
    """A flag for each element, or one for all."""
    origin: Any = None
    """Of a pointer: an address in the storage that it belongs to, or 0 if that is unknown.
    There is one for each element, or one for all."""

    def rearranged(self, move: Callable[[Any], Any]) -> "Value":
        """`move` only moves an array's elements about."""
        rest = (move(part) if is_array(part) else part for part in self[1:])
        return Value(move(self.data), *rest)

    def spread(self, shape: tuple[int, ...]) -> "Value":
        """The same, with an element and a flag at each place of this shape."""
        data, made_up = (numpy.broadcast_to(part, shape) for part in self[:2])
        return Value(data, made_up, self.origin)


def is_array(part: Any) -> bool:
    return type(part) is numpy.ndarray and part.ndim > 0


def any_of(flags: Any) -> bool:
    """It is much quicker than `numpy.any` for a single flag."""
    return bool(flags.any() if type(flags) is numpy.ndarray else flags)


def dtype_of(element: str) -> Any:
    """A float of 8 bits is only ever moved, so it is held as its byte."""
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
    """The nearest floats of this type. A tie goes to the even one."""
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
