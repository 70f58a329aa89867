"""Turns what a workload's processes journalled about their dry run into notes for a report."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from kbundle.model.errors import listing
from kbundle.model.warning import warning
from kbundle.recording.journal import Entries, of_kind, uncaptured_in


def _of_uncaptured(entries: Entries) -> Iterator[str]:
    found = uncaptured_in(entries)
    for cause in dict.fromkeys(item.cause for item in found):
        names = listing([item.kernel for item in found if item.cause == cause], most=8)
        yield f"The bundle leaves out {names}, so production still compiles: {cause}"


def texts(kind: str, entries: Entries) -> list[str]:
    return sorted({entry["text"] for entry in of_kind(kind, entries)})


def discarded(entries: Entries, folder: Path) -> list[str]:
    """Return the files whose changes were thrown away. Those in `folder` are first and relative."""
    inside = os.path.join(folder.resolve(), "")
    paths = (path.removeprefix(inside) for path in texts("discarded", entries))
    return sorted(paths, key=os.path.isabs)


def notes(entries: Entries, folder: Path) -> Iterator[str]:
    """Yield the notes on workloads that finished. Files in `folder` are named relative to it."""
    yield from texts("note", entries) + denials(entries)
    yield from (warning("left-out", text) for text in _of_uncaptured(entries))
    yield from (warning("read-zeros", text) for text in _of_zeros(entries, folder))


def denials(entries: Entries) -> list[str]:
    """Return a warning for each change to a file that the dry run denied."""
    return [warning("write-denied", text) for text in texts("denied", entries)]


def causes(failure: str, entries: Entries, folder: Path) -> Iterator[str]:
    """Yield the likely causes of a workload's failure, which its last output need not show."""
    yield from [cause for cause in texts("refused", entries) if cause[:200] not in failure][:4]
    yield from texts("denied", entries) + texts("note", entries)
    yield from (e["text"] for e in of_kind("hint", entries) if re.search(e["signs"], failure))
    yield from _of_uncaptured(entries)
    yield from _of_zeros(entries, folder)
    if paths := listing(discarded(entries, folder), most=3):
        yield f"What it wrote to {paths} was thrown away. To keep a log, name it in `writes`."


def _of_zeros(entries: Entries, folder: Path) -> Iterator[str]:
    folders = re.compile(rf"^/.*?/(site|dist)-packages/|{re.escape(str(folder.resolve()))}/")
    if lines := sorted(folders.sub("", place) for place in texts("zeros", entries)):
        yield (
            f"These lines read made-up values as zeros: {listing(lines, most=20)}. If a launch "
            "depends on one, as with a mixture of experts, run `kbundle ship --on-device`."
        )
