"""Carries out one launch's loads and stores, each within the storage that its pointer is from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy

from kbundle.dryrun.computing.ir import NotComputable
from kbundle.dryrun.computing.values import (
    UNSIGNED,
    Value,
    any_of,
    from_bits,
    is_array,
    to_bits,
    unsigned,
    width_of,
)
from kbundle.dryrun.validity import REAL, SETTLED, STALE, Validity

_ATOMICS: dict[str, Any] = {
    "add": numpy.add,
    "and": numpy.bitwise_and,
    "or": numpy.bitwise_or,
    "xor": numpy.bitwise_xor,
    "max": numpy.maximum,
    "min": numpy.minimum,
    "umax": lambda a, b: numpy.maximum(unsigned(a), unsigned(b)).view(a.dtype),
    "umin": lambda a, b: numpy.minimum(unsigned(a), unsigned(b)).view(a.dtype),
}
"""The atomic operators whose outcome does not depend on the order of the threads."""


@dataclass(eq=False)
class Storage:
    address: int
    size: int
    content: Any = None
    """The storage's bytes as a NumPy array, or None if it is all made up and never touched."""
    validity: Validity | None = None
    is_bounded: bool = True
    """False if the storage has no content and only one address inside it is known."""
    overwritten: list[tuple[Any, Any, Any]] = field(default_factory=list)
    """For each store: the places of its elements, their earlier bits and their earlier states."""
    is_uncertain: bool = False
    """Whether a GPU might have written other elements of the storage than this launch did."""
    got_made_up: bool = False
    got_real: bool = False

    def elements(self, width: int) -> Any:
        return self.content[: self.size // width * width].view(UNSIGNED[width])


class Memory:
    def __init__(self, find: Callable[[int, bool], Storage | None]) -> None:
        """`find(address, writing)` must return the live storage at an address, or None."""
        self._find = find
        self.written: dict[int, Storage] = {}
        self._read: list[Storage] = []

    def load(self, element: str, pointer: Value, mask: Any = None, other: Any = None) -> Value:
        """Load through a pointer. Elements outside the pointer's storage are made up.

        Elements that are masked off get `other`, or zero if there is no `other`.
        """
        shape, width = pointer.data.shape, width_of(element)
        lanes = _lanes(pointer, mask)
        bits, made_up = numpy.zeros(pointer.data.size, UNSIGNED[width]), numpy.zeros(shape, bool)
        flags = made_up.reshape(-1)
        flags[lanes] = True
        for storage, chosen, places in self._split(pointer, lanes, width, writing=False):
            if storage and storage.validity:
                inside = _inside(storage, places, width)
                chosen, places = chosen[inside], places[inside] // width
                found, states = storage.elements(width)[places], storage.validity.get(places, width)
                flags[chosen] = storage.is_uncertain
                if states.any():
                    found.view(numpy.uint8)[states.reshape(-1) == STALE] = 0
                    flags[chosen] |= states.any(-1)
                bits[chosen] = found
        data, is_made_up = from_bits(bits, element).reshape(shape), made_up | pointer.made_up
        if mask is not None:
            is_made_up = is_made_up & mask.data | mask.made_up
            if other is not None:
                data = numpy.where(mask.data, data, other.data)
                is_made_up = is_made_up | other.made_up & ~mask.data
        return Value(data[()], is_made_up if any_of(is_made_up) else False)

    def store(self, element: str, pointer: Value, value: Value, mask: Any = None) -> None:
        shape, width = pointer.data.shape, width_of(element)
        lanes, made_up = _lanes(pointer, mask), value.made_up | pointer.made_up
        if mask is not None and any_of(mask.made_up):
            made_up = made_up | mask.made_up
            self._mark_maybe_written(pointer, numpy.flatnonzero(_flat(mask.made_up, shape)), width)
        bits, made_up = _flat(to_bits(value.data, element), shape), _flat(made_up, shape)
        for storage, chosen, places in self._split(pointer, lanes, width, writing=True):
            assert storage is not None
            inside = _inside(storage, places, width)
            if any_of(pointer.made_up):
                guessed = _flat(pointer.made_up, shape)[chosen]
                storage.is_uncertain |= bool(guessed.any())
                is_stray = not (inside | guessed).all()
            else:
                is_stray = not inside.all()
            if is_stray and storage.is_bounded:
                raise NotComputable("it writes outside a tensor")
            chosen, places = chosen[inside], places[inside] // width
            _put(storage, places, bits[chosen], made_up[chosen], is_float="f" in element)

    def update(self, operator: str, element: str, pointer: Value, *operands: Value) -> Value:
        """Perform an atomic operation. Its result depends on thread order, and so is made up."""
        shape = pointer.data.shape
        mask = operands[1] if operator != "cas" and len(operands) > 1 else Value(numpy.True_)
        waiting, addresses = _flat(mask.data, shape).copy(), _flat(pointer.data, shape)
        results = self.load(element, pointer, mask).data
        while True:
            # Lanes with the same address take turns.
            lanes, now = numpy.flatnonzero(waiting), numpy.zeros(waiting.shape, bool)
            now[lanes[numpy.unique(addresses[lanes], return_index=True)[1]]] = True
            turn = Value(now.reshape(shape), mask.made_up)
            old, given = self.load(element, pointer, turn), operands[0]
            if operator in _ATOMICS:
                new = Value(_ATOMICS[operator](old.data, given.data), old.made_up | given.made_up)
            elif operator == "cas":
                new = Value(numpy.where(old.data == given.data, operands[1].data, old.data), True)
            else:
                new = Value(old.data + given.data if operator == "fadd" else given.data, True)
            self.store(element, pointer, new, turn)
            results = numpy.where(turn.data, old.data, results)
            waiting &= ~now
            if not waiting.any():
                return Value(results, True)

    def mark_uncertain(self, address: int) -> None:
        """Record that a GPU might have written anywhere in the storage at this address."""
        if storage := self._storage(address, writing=True):
            storage.is_uncertain = True

    def commit(self) -> None:
        for storage in self.written.values():
            if storage.is_uncertain and storage.validity:
                storage.validity.mark_settled()
                storage.got_made_up, storage.got_real = True, False

    def undo(self) -> None:
        for storage in self.written.values():
            for places, bits, states in reversed(storage.overwritten):
                assert storage.validity is not None
                storage.elements(bits.itemsize)[places] = bits
                storage.validity.put(places, states)

    def _mark_maybe_written(self, pointer: Value, lanes: Any, width: int) -> None:
        """Record that a GPU may or may not have written through these lanes."""
        guessed = _flat(pointer.made_up, pointer.data.shape)
        for storage, chosen, places in self._split(pointer, lanes, width, writing=True):
            assert storage is not None
            storage.is_uncertain |= bool(guessed[chosen].any())
            if storage.validity:
                places = places[_inside(storage, places, width)] // width
                states = storage.validity.get(places, width)
                storage.overwritten.append((places, storage.elements(width)[places], states))
                storage.validity.put(places, numpy.where(states == REAL, SETTLED, states))
                storage.got_made_up = True

    def _split(
        self, pointer: Value, lanes: Any, width: int, *, writing: bool
    ) -> Iterator[tuple[Storage | None, Any, Any]]:
        """Yield each storage that these lanes point into, with its lanes and their byte offsets."""
        addresses, origin = pointer.data.reshape(-1), pointer.origin
        origins = _flat(origin, pointer.data.shape) if is_array(origin) else None
        while lanes.size:
            first = int(origin if origins is None else origins[lanes[0]])
            storage = self._storage(first, writing=writing)
            if writing and storage is None:
                raise NotComputable("it writes through a pointer that belongs to no tensor")
            start, size = (storage.address, storage.size) if storage else (first, 1)
            if origins is None:
                chosen, lanes = lanes, lanes[:0]
            else:
                belongs = (origins[lanes] >= start) & (origins[lanes] < start + size)
                chosen, lanes = lanes[belongs], lanes[~belongs]
            yield storage, chosen, addresses[chosen] - start

    def _storage(self, address: int, *, writing: bool) -> Storage | None:
        for storage in (*self.written.values(), *(() if writing else self._read)):
            if 0 <= address - storage.address < storage.size:
                return storage
        if len(self._read) + len(self.written) > 1024:
            raise NotComputable("it reaches too many tensors")
        if found := self._find(address, writing) if address > 0 else None:
            if writing:
                self.written[found.address] = found
            else:
                self._read.append(found)
        return found


def _put(storage: Storage, places: Any, bits: Any, made_up: Any, *, is_float: bool) -> None:
    """Write elements to a storage, and keep what they overwrite so that it can be undone.

    A made-up float is stored as zero, as it is for torch's operators, so that zeros never turn into
    NaNs.
    """
    if storage.validity is None:
        return
    elements, width = storage.elements(bits.itemsize), bits.itemsize
    storage.overwritten.append((places, elements[places], storage.validity.get(places, width)))
    elements[places] = bits
    if places.size > 1 and not (places[1:] > places[:-1]).all():
        # A GPU lets any of the lanes that share an address win.
        made_up = numpy.isin(places, places[made_up | (elements[places] != bits)])
    states = numpy.zeros((places.size, width), numpy.uint8)
    if made_up.any():
        storage.got_made_up, states[made_up] = True, STALE if is_float else SETTLED
        if is_float:
            elements[places[made_up]] = 0
    storage.got_real |= not made_up.all()
    storage.validity.put(places, states)


def _lanes(pointer: Value, mask: Value | None) -> Any:
    if mask is None:
        return numpy.arange(pointer.data.size)
    return _flat(mask.data, pointer.data.shape).nonzero()[0]


def _inside(storage: Storage, offsets: Any, width: int) -> Any:
    return (offsets >= 0) & (offsets <= storage.size - width) & (offsets & width - 1 == 0)


def _flat(part: Any, shape: tuple[int, ...]) -> Any:
    return (part if is_array(part) else numpy.full(shape, part)).reshape(-1)
