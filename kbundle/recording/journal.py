"""How a workload's processes report to the command that runs them, however they exit.

Each process appends a line the first time it sees something, before it goes on, and keeps the
counts in a mapped file. Nothing is left to flush, and nothing grows with the number of launches.
"""

import array
import json
import mmap
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kbundle.model.builds import Build
from kbundle.model.encoding import compact
from kbundle.model.uncaptured import Uncaptured
from kbundle.system.files import write_file
from kbundle.system.locks import Lock

_PAGE = mmap.ALLOCATIONGRANULARITY
_PER_PAGE = _PAGE // 8

Entries = Sequence[tuple[dict[str, Any], int]]
"""The entries of some journals, each with its count."""


class Journal:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = Lock()
        self._begin()
        os.register_at_fork(after_in_child=self._begin)

    def add(self, line: bytes, count: int = 1) -> None:
        """Add to the count of a `line` that `entry` made, and write the line if it is new."""
        with self._lock:
            if (slot := self._slots.get(line)) is None:
                slot = self._slots[line] = self._append(line)
            self._pages[slot // _PER_PAGE][slot % _PER_PAGE] += count

    def add_build(self, build: Build) -> None:
        """Journal a build. Its line has the artifacts' digests, and their bytes go into files."""
        for item in build.artifacts:
            write_file(self._folder / f"{item.sha256}.artifact", bytes(item.data), durable=False)
        self.add(entry("build", build=build.to_json()))

    def _begin(self) -> None:
        self._stem = self._folder / f"{os.getpid()}-{os.urandom(6).hex()}"
        self._slots: dict[bytes, int] = {}
        self._pages: list[memoryview] = []

    def _append(self, line: bytes) -> int:
        slot = len(self._slots)
        if slot == len(self._pages) * _PER_PAGE:
            with self._stem.with_suffix(".counts").open("a+b") as file:
                # Written and not just extended: a full disk must fail here, not as SIGBUS later.
                file.write(bytes(_PAGE))
                file.flush()
                page = mmap.mmap(file.fileno(), _PAGE, offset=len(self._pages) * _PAGE)
            self._pages.append(memoryview(page).cast("Q"))
        with self._stem.with_suffix(".lines").open("ab") as file:
            file.write(line)
        return slot


def entry(kind: str, **fields: Any) -> bytes:
    return compact({"kind": kind, **fields}) + b"\n"


def read_journals(folder: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Yield every process's entries, each with its count."""
    for path in sorted(folder.glob("*.lines")):
        *lines, _unfinished = path.read_bytes().split(b"\n")
        counts = array.array("Q", path.with_suffix(".counts").read_bytes())
        for item, count in zip(map(json.loads, lines), counts, strict=False):
            if item["kind"] == "build":
                item["build"] = _with_bytes(Build.from_json(item["build"]), folder)
            yield item, count


def _with_bytes(build: Build, folder: Path) -> Build:
    paths = ((item, folder / f"{item.sha256}.artifact") for item in build.artifacts)
    return replace(build, artifacts=tuple(replace(a, data=path.read_bytes()) for a, path in paths))


def of_kind(kind: str, entries: Entries) -> Iterator[dict[str, Any]]:
    return (item for item, _ in entries if item["kind"] == kind)


def uncaptured_in(entries: Entries) -> list[Uncaptured]:
    """Return the kernels that the workloads left to their JITs, each once."""
    return sorted({Uncaptured(item["kernel"], item["cause"]) for item in of_kind("left", entries)})
