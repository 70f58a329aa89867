"""Host code as a bundle stores it: one part for each name, with its entries one after another."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any, NamedTuple

from kbundle.bundle.format import Key, Part
from kbundle.model.encoding import typed
from kbundle.model.host_code import HostCode, HostEntry

MAX_HOST_PART = 1 << 30
_BASE_SIZE = 1 << 17
"""Enough to share much, and little to unpack before each other part."""


@dataclass(frozen=True)
class HostPart:
    jit: str
    name: str
    part: Part
    spans: list[tuple[HostEntry, slice]]
    base: Part | None
    """Another's part, which this one's frame copies from."""

    @classmethod
    def read(cls, key: Key, data: Any) -> "HostPart":
        jit, name = typed(key[1], str), typed(key[2], str)
        entries = [
            HostEntry.from_json(item | {"jit": jit, "name": name}) for item in data["entries"]
        ]
        ends = list(accumulate(typed(item["size"], int) for item in data["entries"]))
        spans = map(slice, [0, *ends], ends)
        part, base = Part.from_json(data["part"]), data["base"] and Part.from_json(data["base"])
        return cls(jit, name, part, [*zip(entries, spans, strict=True)], base or None)


class HostRecord(NamedTuple):
    key: Key
    entries: list[Any]
    data: bytes


def host_records(code: Iterable[HostCode]) -> Iterator[list[HostRecord]]:
    """For each JIT. The first is the best base for the rest: a JIT's host code is much alike."""
    ordered = sorted(code, key=_key)
    for _, own in groupby(ordered, key=lambda item: item.entry.jit):
        records = (_record(key, list(items)) for key, items in groupby(own, key=_key))
        yield sorted(records, key=lambda record: abs(len(record.data) - _BASE_SIZE))


def _key(item: HostCode) -> Key:
    return ["host", item.entry.jit, item.entry.name]


def _record(key: Key, items: list[HostCode]) -> HostRecord:
    entries = [item.entry.to_json() | {"size": len(item.data)} for item in items]
    listed = [{k: v for k, v in entry.items() if k not in ("jit", "name")} for entry in entries]
    return HostRecord(key, listed, b"".join(item.data for item in items))
