"""Tracks which bytes of a storage are real, and limits what is computed. This needs no torch."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy
from numpy.lib.stride_tricks import as_strided

MAX_FLOATS = 1 << 18
MAX_INTEGERS = 1 << 20
"""The most elements that a tensor of a computed operation may have. The limit for integers is
higher, since they are cheap to compute and programs read them."""
SMALL_STORAGE = 8 << 20
"""The size in bytes above which a storage on a device is always made up."""

REAL, STALE, SETTLED, KEPT = range(4)
"""The states of a byte. All but REAL are made up. A STALE byte may still hold an earlier value. A
SETTLED byte holds what a program that reads zeros should see. A KEPT byte was real or settled until
a dropped kernel could reach it, and that kernel may never have written it. Only a computed launch
treats KEPT differently from STALE."""


def is_inexact(dtype: Any) -> bool:
    return bool(dtype.is_floating_point or dtype.is_complex)


def is_small(shape: Any, dtype: Any) -> bool:
    return bool(math.prod(shape) <= (MAX_FLOATS if is_inexact(dtype) else MAX_INTEGERS))


class Elements(NamedTuple):
    """Where a tensor lies in its storage."""

    start: int
    """The offset of the first element, in bytes."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    width: int

    @classmethod
    def of(cls, tensor: Any, start: int) -> "Elements":
        return cls(start, tensor.shape, tensor.stride(), tensor.element_size())

    def within(self, storage: Any) -> Any:
        """Return these elements' view of an array that has an item for each byte of the storage.

        The view's last axis runs over an element's bytes. An axis with stride 0 has length 1.
        """
        axes = list(zip(self.shape, self.strides, strict=True))
        shape = [size if stride else min(size, 1) for size, stride in axes]
        steps = [stride * self.width for _, stride in axes]
        return as_strided(storage[self.start :], (*shape, self.width), (*steps, 1))

    def cover(self, size: int) -> bool:
        """Whether these elements fill a storage of `size` bytes.

        Counting them would not tell, because a view may overlap itself.
        """
        covered = 1
        for step, length in sorted(zip(self.strides, self.shape, strict=True)):
            if length != 1 and step not in (0, covered):
                return False
            covered *= length if step else 1
        return covered * self.width == size


class Validity:
    """Holds the state of each byte of a storage. A call's cost follows the elements it names."""

    def __init__(self, size: int, *, real: bool) -> None:
        self.size = size
        self._states = [REAL if real else STALE]
        """The state that each code stands for, so that a state can be replaced at once."""
        self._codes: Any = None
        """Each byte's code, or None while all are 0. Its pages cost nothing until written."""

    def holds(self, elements: Elements) -> bool:
        """Whether all of these elements are real."""
        if self._codes is None:
            return self._states[0] == REAL
        return bool(self._are(elements, REAL).all())

    def flags(self, elements: Elements) -> Any:
        """Return whether each element is real, as a NumPy array of the elements' shape."""
        return numpy.broadcast_to(self._are(elements, REAL).all(-1), elements.shape).copy()

    def write(self, elements: Elements, real: bool | Any, *, settled: bool = False) -> None:
        """Record a write. `real` is for all of the elements, or an array with a flag for each."""
        made_up = SETTLED if settled else STALE
        if isinstance(real, bool):
            self._fill(elements, REAL if real else made_up)
        else:
            codes = numpy.where(real, self._code(REAL), self._code(made_up))
            elements.within(self._all_codes())[...] = codes[..., None]

    def settle(self, elements: Elements, content: Any) -> None:
        """Zero the stale bytes of these elements in `content`, an array of the storage's bytes."""
        if not (stale := self._are(elements, STALE, KEPT)).any():
            return
        if stale.all():
            elements.within(content)[...] = 0
            self._fill(elements, SETTLED)
        else:
            elements.within(content)[stale] = 0
            elements.within(self._all_codes())[stale] = self._code(SETTLED)

    @contextmanager
    def settled_for_a_while(self, elements: Elements, content: Any) -> Iterator[None]:
        """Zero these elements' stale bytes, but then give the kept ones their values back."""
        if not (kept := self._are(elements, KEPT)).any():
            self.settle(elements, content)
            yield
            return
        view = elements.within(content)
        earlier = view.copy()
        numpy.copyto(view, 0, where=kept | self._are(elements, STALE))
        try:
            yield
        finally:
            numpy.copyto(view, earlier, where=kept)

    def get(self, places: Any, width: int) -> Any:
        """Return the states of the elements at these indices, as a row of `width` for each."""
        if self._codes is None:
            return numpy.full((len(places), width), self._states[0], numpy.uint8)
        codes = self._elements(width)[places].view(numpy.uint8)
        return numpy.array(self._states, numpy.uint8).take(codes).reshape(-1, width)

    def put(self, places: Any, states: Any) -> None:
        """Set the states of the elements at these indices, from rows such as `get` returns."""
        if self._codes is not None or (states != self._states[0]).any():
            codes = numpy.array([self._code(state) for state in range(4)], numpy.uint8)
            elements = self._elements(states.shape[1])
            elements[places] = codes.take(states).view(elements.dtype)[:, 0]

    def mark_settled(self) -> None:
        """Mark every real byte as made up, but as holding what follows from reading zeros."""
        self._replace([SETTLED if state == REAL else state for state in self._states])

    def mark_kept(self) -> None:
        """Record that a dropped kernel may or may not have written to any byte."""
        self._replace([STALE if state == STALE else KEPT for state in self._states])

    def _replace(self, states: list[int]) -> None:
        if len(set(states)) == 1:
            states, self._codes = states[:1], None
        elif len(states) > 250:
            merged = list(dict.fromkeys(states))
            codes = numpy.array([merged.index(state) for state in states], numpy.uint8)
            for start in range(0, self.size, 1 << 16):
                if (part := self._all_codes()[start : start + (1 << 16)]).any():
                    part[...] = codes.take(part)
            states = merged
        self._states = states

    def _fill(self, elements: Elements, state: int) -> None:
        if self._codes is None and state == self._states[0]:
            return
        if elements.cover(self.size):
            self._states, self._codes = [state], None
        else:
            elements.within(self._all_codes())[...] = self._code(state)

    def _are(self, elements: Elements, *states: int) -> Any:
        """Return whether each byte of the elements has one of `states`, or one flag for all."""
        matches = [state in states for state in self._states]
        if self._codes is None or not any(matches):
            return numpy.array(matches[:1])
        if sum(matches) == 1:
            return elements.within(self._codes) == matches.index(True)
        return numpy.array(matches)[elements.within(self._codes)]

    def _code(self, state: int) -> int:
        if state not in self._states:
            self._states.append(state)
        return self._states.index(state)

    def _elements(self, width: int) -> Any:
        return self._all_codes()[: self.size // width * width].view(f"u{width}")

    def _all_codes(self) -> Any:
        if self._codes is None:
            self._codes = numpy.zeros(self.size, numpy.uint8)
        return self._codes
