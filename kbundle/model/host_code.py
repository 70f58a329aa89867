"""Code for the host that a JIT would otherwise make in production. Nothing here runs it."""

import base64
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import zstandard

from kbundle.model.devices import Profile
from kbundle.model.encoding import typed
from kbundle.model.records import Record


@dataclass(frozen=True)
class HostEntry(Record):
    jit: str
    name: str
    """For people. The entries of one name are stored together, and so are those of every rank."""
    key: str
    """What the JIT looks it up by. It covers all that the code was made from."""
    variant: str
    """Tells apart the entries of one key, among which the JIT chooses by looking into them. Those
    that differ only after a slash serve the same calls."""
    device: Profile | None
    """None for what was compiled together with a cubin, and serves wherever that does."""

    @property
    def identity(self) -> tuple[str, str, str, str, int]:
        card = (self.device.name, self.device.sm_count) if self.device else ("", 0)
        return self.jit, self.key, self.variant, *card


@dataclass(frozen=True)
class HostCode:
    entry: HostEntry
    data: bytes = field(repr=False)

    def to_json(self) -> dict[str, Any]:
        packed = base64.b64encode(zstandard.compress(self.data)).decode()
        return {**self.entry.to_json(), "data": packed}

    @classmethod
    def from_json(cls, data: Any) -> Self:
        try:
            unpacked = zstandard.decompress(base64.b64decode(typed(data["data"], str)))
        except zstandard.ZstdError as error:
            raise ValueError(f"host code does not unpack ({error})") from None
        return cls(HostEntry.from_json(data), unpacked)


def distinct(found: Iterable[HostCode]) -> tuple[HostCode, ...]:
    """Each once, in order. Two processes make other bytes of the same thing."""
    unique = {item.entry.identity: item for item in found}
    return tuple(unique[identity] for identity in sorted(unique))
