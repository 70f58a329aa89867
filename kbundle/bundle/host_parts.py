"""Host code as a bundle stores it: one part for each name, with its entries one after another."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any

from kbundle.bundle.format import Key, Part
from kbundle.model.encoding import typed
from kbundle.model.host_code import HostCode, HostEntry

MAX_HOST_PART = 1 << 30


@dataclass(frozen=True)
class HostPart:
    jit: str
    name: str
    part: Part
    spans: list[tuple[HostEntry, slice]]

    @classmethod
    def read(cls, key: Key, data: Any) -> "HostPart":
        jit, name = typed(key[1], str), typed(key[2], str)
        entries = [
            HostEntry.from_json(item | {"jit": jit, "name": name}) for item in data["entries"]
        ]
        ends = list(accumulate(typed(item["size"], int) for item in data["entries"]))
        spans = map(slice, [0, *ends], ends)
        return cls(jit, name, Part.from_json(data["part"]), [*zip(entries, spans, strict=True)])


def host_records(code: Iterable[HostCode]) -> Iterator[tuple[Key, list[Any], bytes]]:
    """Each record's key and `entries`, and the bytes of its part."""

    def place(item: HostCode) -> Key:
        return ["host", item.entry.jit, item.entry.name]

    for key, group in groupby(sorted(code, key=place), key=place):
        items = list(group)
        entries = [item.entry.to_json() | {"size": len(item.data)} for item in items]
        listed = [{k: v for k, v in entry.items() if k not in ("jit", "name")} for entry in entries]
        yield key, listed, b"".join(item.data for item in items)
