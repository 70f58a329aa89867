"""What a compiler finds in a kernel's source, before any candidate is built."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from kbundle.model.candidates import Space
from kbundle.model.encoding import typed
from kbundle.model.targets import Target

_LISTS = ("entries", "args", "tune_by", "constants", "filters")


@dataclass(frozen=True)
class SourceInfo:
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
    entry_targets: Mapping[str, tuple[Target, ...]] = field(default_factory=dict)
    """The targets of each entry that the source defines for some targets only."""
    targets: tuple[Target, ...] = ()
    """For code that is compiled already, the targets of every other entry."""

    @classmethod
    def merge(cls, by_target: Mapping[Target, "SourceInfo"]) -> "SourceInfo":
        """The entries of every target. All else is taken from the newest target."""
        targets: dict[str, list[Target]] = {}
        for target, info in sorted(by_target.items()):
            for entry in info.entries:
                targets.setdefault(entry, []).append(target)
        partial = {entry: tuple(on) for entry, on in targets.items() if len(on) < len(by_target)}
        newest = by_target[max(by_target)]
        return replace(newest, entries=tuple(sorted(targets)), entry_targets=partial)

    def to_json(self) -> dict[str, Any]:
        only = {entry: [str(target) for target in on] for entry, on in self.entry_targets.items()}
        return {
            **{key: getattr(self, key) for key in _LISTS},
            "tune": self.tune.to_json(),
            "only": only,
            **({"targets": [str(target) for target in self.targets]} if self.targets else {}),
        }

    @classmethod
    def from_json(cls, data: Any) -> "SourceInfo":
        lists: dict[str, Any] = {
            key: tuple(typed(text, str) for text in data[key]) for key in _LISTS
        }
        only = {entry: tuple(map(Target.parse, on)) for entry, on in data["only"].items()}
        targets = tuple(map(Target.parse, data.get("targets", ())))
        return cls(tune=Space.from_json(data["tune"]), entry_targets=only, targets=targets, **lists)
