"""Which bytes of a storage are real, and how much a dry run computes. Nothing here needs torch."""

import math
from typing import Any, NamedTuple

import numpy
from numpy.lib.stride_tricks import as_strided

MAX_FLOATS = 1 << 18
MAX_INTEGERS = 1 << 20
"""Elements in any tensor of an operation that is computed. Integers are cheap, and get read."""
SMALL_STORAGE = 8 << 20
"""Bytes. A larger storage on a device is always made up."""

_REAL, _STALE, _SETTLED = range(3)
"""The states of a byte. A stale one is made up, and may still hold an earlier value. A settled one
is made up too, but holds what a program that reads zeros should see."""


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

    def within(self, storage: Any) -> Any:
        """A view of their part of an array that has an item for each byte of the storage.

        Its last axis is for an element's bytes. An axis that only repeats has length 1.
        """
        axes = list(zip(self.shape, self.strides, strict=True))
        shape = [size if stride else min(size, 1) for size, stride in axes]
        steps = [stride * self.width for _, stride in axes]
        return as_strided(storage[self.start :], (*shape, self.width), (*steps, 1))

    def cover(self, size: int) -> bool:
        """Whether they fill a storage. Views may overlap themselves, so a count does not tell."""
        covered = 1
        for step, length in sorted(zip(self.strides, self.shape, strict=True)):
            if length != 1 and step not in (0, covered):
                return False
            covered *= length if step else 1
        return covered * self.width == size


class Validity:
    """The state of each byte of a storage. A call costs only as much as the elements it names."""

    def __init__(self, size: int, *, real: bool) -> None:
        self.size = size
        self._usual = _REAL if real else _STALE
        self._changes: Any = None
        """None while all bytes are in the usual state. Then each byte's state XOR the usual one,
        so that the pages of this array cost nothing until they are written."""

    def holds(self, elements: Elements) -> bool:
        """Whether all of these are real."""
        if self._changes is None:
            return self._usual == _REAL
        return bool(self._are(_REAL, elements).all())

    def flags(self, elements: Elements) -> Any:
        """Whether each is real, as a NumPy array of their shape."""
        return numpy.broadcast_to(self._are(_REAL, elements).all(-1), elements.shape).copy()

    def write(self, elements: Elements, real: bool | Any, *, settled: bool = False) -> None:
        """Record a write. `real` is for all of the elements, or an array with a flag for each."""
        made_up = _SETTLED if settled else _STALE
        if isinstance(real, bool):
            self._fill(elements, _REAL if real else made_up)
        else:
            states = numpy.where(real, _REAL, made_up)[..., None]
            self._changes_at(elements)[...] = states ^ self._usual

    def settle(self, elements: Elements, content: Any) -> None:
        """Zero the stale bytes of these elements in `content`, an array of the storage's bytes."""
        if not (stale := self._are(_STALE, elements)).any():
            return
        if stale.all():
            elements.within(content)[...] = 0
            self._fill(elements, _SETTLED)
        else:
            elements.within(content)[stale] = 0
            self._changes_at(elements)[stale] = _SETTLED ^ self._usual

    def _fill(self, elements: Elements, state: int) -> None:
        if self._changes is None and state == self._usual:
            return
        if elements.cover(self.size):
            self._usual, self._changes = state, None
        else:
            self._changes_at(elements)[...] = state ^ self._usual

    def _are(self, state: int, elements: Elements) -> Any:
        """A flag for each of their bytes, or one for all."""
        if self._changes is None:
            return numpy.array([state == self._usual])
        return elements.within(self._changes) == state ^ self._usual

    def _changes_at(self, elements: Elements) -> Any:
        if self._changes is None:
            self._changes = numpy.zeros(self.size, numpy.uint8)
        return elements.within(self._changes)
