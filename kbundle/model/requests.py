"""A call reduced to what dispatch reads of it, which is also a line of the miss log."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kbundle.model.candidates import Value, params_from_json
from kbundle.model.code import Dim3, dims_from_json
from kbundle.model.devices import Profile
from kbundle.model.files import compact, parse_record, read_text, reading_record, typed

FORMAT = "kbundle-request"
VERSION = 1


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
        header = {"format": FORMAT, "version": VERSION, "bundle": bundle, "reason": reason}
        return compact({**header, **self.to_json()}) + b"\n"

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


_FIX = "Remove that line."


def is_miss_log(path: Path) -> bool:
    with reading_record(path, "trace or miss log", "Name a file that kbundle wrote."):
        text = read_text(path)
    return not text.strip() or f'"{FORMAT}"' in text[:65536]


def read_miss_log(path: Path, bundle: str) -> Iterator[tuple[str, Request]]:
    """The distinct requests made of the named bundle, each with its place in the file."""
    seen = set()
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip() or line in seen:
            continue
        seen.add(line)
        with reading_record(f"{path}:{number}", "request", _FIX):
            data = parse_record(line, FORMAT, VERSION)
            request = Request.from_json(data) if data["bundle"] == bundle else None
        if request:
            yield f"{path}:{number}", request


def _fact(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(typed(extent, int) for extent in value)
    return typed(value, bool, int, float, str, type(None))
