"""What a compiler finds in a kernel's source, before any candidate is built."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from kbundle.model.candidates import Space
from kbundle.model.encoding import typed
from kbundle.model.targets import Target

_LISTS = ("entries", "args", "tune_by", "constants", "filters")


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
    only: Mapping[str, tuple[Target, ...]] = field(default_factory=dict)
    """The targets of each match that the source does not define for all of them."""

    @classmethod
    def across(cls, surveys: Mapping[Target, "Survey"]) -> "Survey":
        """One survey from those of each target."""
        targets: dict[str, list[Target]] = {}
        for target, survey in sorted(surveys.items()):
            for entry in survey.entries:
                targets.setdefault(entry, []).append(target)
        only = {entry: tuple(on) for entry, on in targets.items() if len(on) < len(surveys)}
        return replace(surveys[max(surveys)], entries=tuple(sorted(targets)), only=only)

    def to_json(self) -> dict[str, Any]:
        only = {entry: [str(target) for target in on] for entry, on in self.only.items()}
        return {
            **{key: getattr(self, key) for key in _LISTS},
            "tune": self.tune.to_json(),
            "only": only,
        }

    @classmethod
    def from_json(cls, data: Any) -> "Survey":
        lists: dict[str, Any] = {
            key: tuple(typed(text, str) for text in data[key]) for key in _LISTS
        }
        only = {entry: tuple(map(Target.parse, on)) for entry, on in data["only"].items()}
        return cls(tune=Space.from_json(data["tune"]), only=only, **lists)
