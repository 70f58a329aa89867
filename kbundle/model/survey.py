"""What a compiler finds in a kernel's source, before any candidate is built."""

from dataclasses import dataclass, field
from typing import Any

from kbundle.model.candidates import Space
from kbundle.model.files import typed

_PYTHON_ONLY = ("constants", "filters")


@dataclass(frozen=True)
class Survey:
    """What a kernel's source says that its table need not repeat."""

    entries: tuple[str, ...] = ()
    """The kernels that an `entry` pattern matches."""
    args: tuple[str, ...] = ()
    tune: Space = field(default_factory=Space)
    tune_by: tuple[str, ...] = ()
    constants: tuple[str, ...] = ()
    """The names that a Python kernel's compiler takes values for."""
    filters: tuple[str, ...] = ()
    """Python functions that rule out rows of `tune`, and that a bundle cannot run."""

    def to_json(self) -> dict[str, Any]:
        lists = {key: getattr(self, key) for key in ("entries", "args", "tune_by")}
        python = {key: names for key in _PYTHON_ONLY if (names := getattr(self, key))}
        return {**lists, **python, "tune": self.tune.to_json()}

    @classmethod
    def from_json(cls, data: Any) -> "Survey":
        entries, args, tune_by = (
            tuple(typed(text, str) for text in data[key]) for key in ("entries", "args", "tune_by")
        )
        python = (tuple(typed(text, str) for text in data.get(key, ())) for key in _PYTHON_ONLY)
        return cls(entries, args, Space.from_json(data["tune"]), tune_by, *python)
