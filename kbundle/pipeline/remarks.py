"""What a workload's processes had to say of their dry run, as notes for a report."""

from collections.abc import Iterator
from pathlib import Path

from kbundle.model.errors import listing
from kbundle.recording.journal import Entries, of_kind


def texts(kind: str, entries: Entries) -> list[str]:
    return sorted({entry["text"] for entry in of_kind(kind, entries)})


def notes(entries: Entries, folder: Path) -> Iterator[str]:
    """For workloads that ran to their end. Files in `folder` are named from there."""
    yield from texts("note", entries)
    for error in texts("refused", entries):
        yield f"A workload caught this and went on, so on a GPU it may launch more: {error}"
    if lines := sorted(at.replace(f"{folder.resolve()}/", "") for at in texts("zeros", entries)):
        yield (
            f"These lines read made-up values as zeros: {listing(lines, most=20)}. If a launch "
            "depends on one, as with a mixture of experts, run `kbundle ship --on-device`."
        )
