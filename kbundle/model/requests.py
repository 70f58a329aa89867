"""A call reduced to what dispatch reads of it, which is also a line of the miss log."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from kbundle.model.candidates import Value, params_from_json
from kbundle.model.code import Dim3, dims_from_json
from kbundle.model.devices import Profile
from kbundle.model.encoding import compact, parse_record, reading_record, typed
from kbundle.model.kernel_source import KernelSource
from kbundle.model.specializations import Specialization

FORMAT = "kbundle-request"
VERSION = 2
"""Only a captured kernel's line needs it, so others are still written as version 1."""

Overrides = tuple[Dim3 | None, Dim3 | None, int | None]
"""A call's `grid`, `block` and `shared`."""
NO_OVERRIDES: Overrides = (None, None, None)


@dataclass(frozen=True)
class Request:
    kernel: str
    device: Profile
    pinned: Mapping[str, Value]
    """The values given to `specialize`."""
    facts: Mapping[str, Any]
    grid: Dim3 | None = None
    block: Dim3 | None = None
    shared: int | None = None

    @property
    def overrides(self) -> Overrides:
        return self.grid, self.block, self.shared

    def to_json(self) -> dict[str, Any]:
        return {
            "kernel": self.kernel,
            "device": self.device.to_json(),
            "specialize": dict(self.pinned),
            "values": dict(self.facts),
            "grid": self.grid,
            "block": self.block,
            "shared": self.shared,
        }

    def log_line(self, bundle: str, reason: str) -> bytes:
        return _log_line(1, bundle, reason, self.to_json())

    @classmethod
    def from_json(cls, data: Any) -> "Request":
        return cls(
            kernel=typed(data["kernel"], str),
            device=Profile.from_json(data["device"]),
            pinned=params_from_json(data["specialize"]),
            facts={name: _fact(value) for name, value in data["values"].items()},
            grid=data["grid"] and dims_from_json(data["grid"]),
            block=data["block"] and dims_from_json(data["block"]),
            shared=typed(data["shared"], int, type(None)),
        )


@dataclass(frozen=True)
class CapturedRequest:
    """A call of a captured kernel, with all that it takes to compile it."""

    device: Profile
    specialization: Specialization
    source: KernelSource

    @property
    def kernel(self) -> str:
        return self.specialization.kernel

    def log_line(self, bundle: str, reason: str) -> bytes:
        fields = {"device": self.device.to_json(), "source": self.source.to_json()}
        return _log_line(VERSION, bundle, reason, {**fields, **self.specialization.to_json()})

    @classmethod
    def from_json(cls, data: Any) -> "CapturedRequest":
        device, source = Profile.from_json(data["device"]), KernelSource.from_json(data["source"])
        return cls(device, Specialization.from_json(data), source)


def _log_line(version: int, bundle: str, reason: str, fields: dict[str, Any]) -> bytes:
    header = {"format": FORMAT, "version": version, "bundle": bundle, "reason": reason}
    return compact({**header, **fields}) + b"\n"


def is_miss_log(text: str) -> bool:
    return not text.strip() or f'"{FORMAT}"' in text[:65536]


def parse_miss_log(
    text: str, place: object
) -> Iterator[tuple[str, str, Request | CapturedRequest]]:
    """Each distinct line's place, the name of the bundle that was asked, and the request."""
    seen = set()
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip() or line in seen:
            continue
        seen.add(line)
        with reading_record(f"{place}:{number}", "request", "Remove that line."):
            data = parse_record(line, FORMAT, VERSION)
            bundle = typed(data["bundle"], str)
            request = (CapturedRequest if "source" in data else Request).from_json(data)
        yield f"{place}:{number}", bundle, request


def _fact(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(typed(extent, int) for extent in value)
    return typed(value, bool, int, float, str, type(None))
