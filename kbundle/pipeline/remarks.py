"""What a workload's processes had to say of their dry run, as notes for a report."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kbundle.model.errors import listing


@dataclass
class Remarks:
    general: set[str] = field(default_factory=set)
    refusals: set[str] = field(default_factory=set)
    zeros: set[str] = field(default_factory=set)
    """The lines that read made-up values."""

    def take(self, entry: Mapping[str, Any]) -> bool:
        """Whether this entry of a journal is a remark."""
        kinds = {"note": self.general, "refused": self.refusals, "zeros": self.zeros}
        if (texts := kinds.get(entry["kind"])) is not None:
            texts.add(entry["text"])
        return texts is not None

    def update(self, other: "Remarks") -> None:
        self.general |= other.general
        self.refusals |= other.refusals
        self.zeros |= other.zeros

    def notes(self, folder: Path) -> Iterator[str]:
        """For workloads that ran to their end. Files in `folder` are named from there."""
        yield from sorted(self.general)
        for error in sorted(self.refusals):
            yield f"A workload caught this and went on, so on a GPU it may launch more: {error}"
        if self.zeros:
            lines = sorted(line.replace(f"{folder.resolve()}/", "") for line in self.zeros)
            yield (
                f"These lines read made-up values as zeros: {listing(lines, most=20)}. If a launch "
                "depends on one, as with a mixture of experts, run `kbundle ship --on-device`."
            )
