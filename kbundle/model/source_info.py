"""What a compiler finds in a kernel's source, before any candidate is built."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from kbundle.model.candidates import Space
from kbundle.model.records import Record, stored
from kbundle.model.targets import Target


@dataclass(frozen=True)
class SourceInfo(Record):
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
    entry_targets: Mapping[str, tuple[Target, ...]] = field(
        default_factory=dict, metadata=stored("only")
    )
    """The targets of each entry that the source defines for some targets only."""
    targets: tuple[Target, ...] = field(default=(), metadata=stored(sparse=True))
    """For code that is compiled already, the targets of every other entry."""

    @classmethod
    def merge(cls, by_target: Mapping[Target, "SourceInfo"]) -> "SourceInfo":
        """Combine the entries of every target, and take all else from the newest target."""
        targets: dict[str, list[Target]] = {}
        for target, info in sorted(by_target.items()):
            for entry in info.entries:
                targets.setdefault(entry, []).append(target)
        partial = {entry: tuple(on) for entry, on in targets.items() if len(on) < len(by_target)}
        newest = by_target[max(by_target)]
        return replace(newest, entries=tuple(sorted(targets)), entry_targets=partial)
