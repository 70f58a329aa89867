"""Which bytes of a storage are real, and how much a dry run computes. Nothing here needs torch."""

import math
from typing import Any, NamedTuple

import numpy

MAX_FLOATS = 1 << 18
MAX_INTEGERS = 1 << 20
"""Elements in any tensor of an operation that is computed. Integers are cheap, and get read."""
SMALL_STORAGE = 8 << 20
"""Bytes. A larger made-up storage is never written, unless one operation makes all of it real."""


def is_inexact(dtype: Any) -> bool:
    return bool(dtype.is_floating_point or dtype.is_complex)


def is_small(shape: Any, dtype: Any) -> bool:
    return bool(math.prod(shape) <= (MAX_FLOATS if is_inexact(dtype) else MAX_INTEGERS))


class Elements(NamedTuple):
    """Where a tensor lies in its storage."""

    start: int
    """In bytes."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    width: int

    @classmethod
    def of(cls, tensor: Any, start: int) -> "Elements":
        return cls(start, tensor.shape, tensor.stride(), tensor.element_size())


class Validity:
    def __init__(self, size: int, *, real: bool) -> None:
        self.size = size
        self.real: bool | Any = real
        """For all the bytes, or a NumPy array with a flag for each."""
        self.stale = False
        """Whether made-up bytes may hold earlier values, and must be zeroed before a read."""

    def holds(self, elements: Elements) -> bool:
        """Whether all of these are real."""
        return self.real if isinstance(self.real, bool) else bool(_part(self.real, elements).all())

    def flags(self, elements: Elements) -> Any:
        """A NumPy array of their shape."""
        if isinstance(self.real, bool):
            return numpy.full(elements.shape, self.real)
        return numpy.array(_part(self.real, elements).all(-1))

    def write(self, elements: Elements, real: bool | Any) -> None:
        """`real` is for all of them, or an array with a flag for each."""
        if isinstance(real, bool) and (real is self.real or self._is_covered(elements)):
            self.write_all(real)
        elif self.real is False and self.size > SMALL_STORAGE:
            self.stale = True
        else:
            flags = numpy.broadcast_to(self.real, self.size).copy()
            _part(flags, elements)[...] = numpy.expand_dims(real, -1)
            self.write_all(True if flags.all() else flags)

    def write_all(self, real: bool | Any) -> None:
        self.stale |= real is not True and (self.real is not False or self.size <= SMALL_STORAGE)
        self.real = real

    def _is_covered(self, elements: Elements) -> bool:
        """Views may overlap themselves, so their count of elements does not tell."""
        covered = 1
        for step, size in sorted(zip(elements.strides, elements.shape, strict=True)):
            if size != 1 and step not in (0, covered):
                return False
            covered *= size if step else 1
        return covered * elements.width == self.size


def _part(flags: Any, elements: Elements) -> Any:
    """With a last axis for an element's bytes."""
    start, shape, strides, width = elements
    steps = (*(stride * width for stride in strides), 1)
    return numpy.lib.stride_tricks.as_strided(flags[start:], (*shape, width), steps)
