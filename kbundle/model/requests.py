"""A call reduced to what decides its candidate, which is also a line of the miss log."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from kbundle.model.candidates import Params
from kbundle.model.code import Dim3
from kbundle.model.definitions import Definitions
from kbundle.model.devices import Profile
from kbundle.model.encoding import compact, parse_record, reading_record, typed
from kbundle.model.records import Record, encoded, stored
from kbundle.model.specializations import Specialization
from kbundle.model.tags import NEWEST_VERSION

FORMAT = "kbundle-request"

Overrides = tuple[Dim3 | None, Dim3 | None, int | None]
"""A call's `grid`, `block` and `shared`."""
NO_OVERRIDES: Overrides = (None, None, None)


@dataclass(frozen=True)
class Request(Record):
    kernel: str
    device: Profile
    pinned: Params = field(default_factory=dict, metadata=stored("specialize"))
    """The parameters that the caller fixed, through `specialize`. A JIT fixes them all."""
    facts: Mapping[str, Any] = field(default_factory=dict, metadata=stored("values"))
    grid: Dim3 | None = None
    block: Dim3 | None = None
    shared: int | None = None
    specialization: Specialization | None = field(default=None, metadata=stored(sparse=True))
    """What a JIT would compile for it."""
    build: Mapping[str, Any] | None = field(default=None, metadata=stored(sparse=True))
    """What nvcc or ninja was asked to build."""

    @classmethod
    def of(cls, wanted: Specialization, device: Profile) -> "Request":
        return cls(wanted.kernel, device, wanted.candidate.params, specialization=wanted)

    @property
    def jit(self) -> str | None:
        return self.specialization.jit if self.specialization else "nvcc" if self.build else None

    @property
    def overrides(self) -> Overrides:
        return self.grid, self.block, self.shared

    def to_json(self) -> Any:
        if (wanted := self.specialization) is None:
            return super().to_json()
        return encoded({"device": self.device, "source": wanted.definitions}) | wanted.to_json()

    def log_line(self, bundle: str, reason: str) -> bytes:
        header = {"format": FORMAT, "version": NEWEST_VERSION}
        return compact({**header, "bundle": bundle, "reason": reason, **self.to_json()}) + b"\n"

    @classmethod
    def from_json(cls, data: Any) -> "Request":
        request = super().from_json({**data, "specialization": None})
        if "source" not in data:
            return replace(request, facts={name: _fact(v) for name, v in request.facts.items()})
        definitions, device = Definitions.from_json(data["source"]), request.device
        return cls.of(Specialization.from_json(data, definitions, device.sm), device)


def is_miss_log(text: str) -> bool:
    return not text.strip() or f'"{FORMAT}"' in text[:65536]


def parse_miss_log(
    text: str, place: object, guard: Callable[[], AbstractContextManager[None]] = nullcontext
) -> Iterator[tuple[str, str, Request]]:
    """Yield each distinct line's place, the name of the bundle that was asked, and the request.

    A line whose error the `guard` suppresses is left out.
    """
    seen = set()
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip() or line in seen:
            continue
        seen.add(line)
        with guard(), reading_record(f"{place}:{number}", "request", "Remove that line."):
            data = parse_record(line, FORMAT, NEWEST_VERSION)
            yield f"{place}:{number}", typed(data["bundle"], str), Request.from_json(data)


def _fact(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(typed(extent, int) for extent in value)
    return typed(value, bool, int, float, str, type(None))
