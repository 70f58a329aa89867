"""Parses the toolkit's heavy headers once for a whole macro sweep, instead of once a candidate.

The swept macros must then be defined after those headers. That is done only for the includes that
open the source, and only if no toolkit header tests those macros. The user's own headers are never
precompiled, so every compile still opens them.
"""

import os
import posixpath
import re
import shutil
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from kbundle.compiler.jobs import Unit
from kbundle.compiler.source_files import Snapshot
from kbundle.model.encoding import digest

_HEAVY = re.compile(
    r"(?:cub|thrust|cuda)/|cooperative_groups"
    r"|(?:algorithm|array|functional|limits|tuple|type_traits|utility)$"
)
_RESERVED = re.compile(r"_|(?:CCCL|CUB|CUDA|LIBCUDACXX|NV|THRUST)_")
_GAP = rb"(?:\s|//[^\n]*|/\*.*?\*/|#[ \t]*pragma[ \t]+once\b)*+"
_GUARD = re.compile(
    rb"%b#[ \t]*ifndef[ \t]+(\w+)%b#[ \t]*define[ \t]+\1\b" % (_GAP, _GAP), re.DOTALL
)
_INCLUDE = re.compile(rb'%b(?:#[ \t]*include[ \t]*([<"])([^>"\n]+)[>"]|\Z)' % _GAP, re.DOTALL)
_TESTED = re.compile(rb"#[ \t]*(?:(?:el)?if(?:n?def)?\b([^\n/]*)|(?:define|undef)[ \t]+(\w+))")
_HEAP = 1 << 30
"""CUB needs over 300 MB, and NVRTC precompiles nothing if its heap is too small."""


def hoistable(unit: Unit, snapshot: Snapshot, toolkit: tuple[str, ...]) -> list[str]:
    """The headers that can be included ahead of the unit's swept macros, if that is worthwhile."""
    if not unit.constants:
        return []

    def in_toolkit(name: str) -> bool:
        return any(os.path.isfile(os.path.join(folder, name)) for folder in toolkit)

    headers: list[str] = []
    guards: set[str] = set()
    seen: set[str] = set()

    def follow(path: str) -> bool:
        """Whether the file holds nothing but includes, so that the search can go on after it."""
        seen.add(path)
        text = re.sub(rb"\\\r?\n", b"", snapshot.files[path].removeprefix(b"\xef\xbb\xbf"))
        position = 0
        if guard := _GUARD.match(text):
            guards.add(guard[1].decode())
            position = guard.end()
        while (match := _INCLUDE.match(text, position)) and match[2]:
            name, position = os.fsdecode(match[2]), match.end()
            near = [posixpath.dirname(path)] if match[1] == b'"' else []
            paths = (posixpath.normpath(posixpath.join(f, name)) for f in (*near, *include))
            if own := next((path for path in paths if path in snapshot.files), None):
                if own in seen or not follow(own):
                    return False
            elif in_toolkit(name):
                headers.append(name)
            else:
                return False
        return match is not None

    include = unit.program.include
    follow(unit.program.source)
    if not any(map(_HEAVY.match, headers)):
        return []
    # A toolkit header would find this file of the user's in place of one of its own.
    names = (posixpath.relpath(path, folder) for folder in include for path in snapshot.files)
    if any(not name.startswith("..") and in_toolkit(name) for name in names):
        return []
    if guards & {*unit.constants, *dict(unit.program.defines)}:
        return []
    if any(map(_RESERVED.match, unit.constants)):
        return []
    return [] if {*unit.constants, *guards} & _tested_macros(toolkit) else headers


@cache
def _tested_macros(toolkit: tuple[str, ...]) -> frozenset[str]:
    """Every name that a header tests or defines."""
    files = {os.path.join(at, n) for top in toolkit for at, _, names in os.walk(top) for n in names}
    texts = (Path(file).read_bytes().replace(b"\\\n", b"") for file in files)
    found = {condition or name for text in texts for condition, name in _TESTED.findall(text)}
    return frozenset(re.findall(r"\w+", b" ".join(found).decode(errors="replace")))


class PrecompiledHeader:
    """A worker's one precompiled header. It is hundreds of megabytes, and valid in one process."""

    def __init__(self, scratch: Path) -> None:
        self._folder = scratch / "precompiled"
        self._creating: Path | None = None

    def options(self, key: Sequence[str]) -> list[str]:
        """The options that use the header made under `key`, or else make it."""
        path = self._folder / f"{digest(list(key))}.pch"
        self._creating = None
        if path.exists():
            return ["--pch-messages=false", f"--use-pch={path}"]
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        if shutil.disk_usage(self._folder).free < 4 * _HEAP or not _reserve_heap():
            return []
        self._creating = path
        return ["--pch-messages=false", f"--create-pch={path}"]

    def discard_if_unfinished(self, handle: Any) -> None:
        """After a compile, drop a header that it left unfinished."""
        if self._creating and nvrtc.nvrtcGetPCHCreateStatus(handle)[0]:
            self._creating.unlink(missing_ok=True)


@cache
def _reserve_heap() -> bool:
    return not nvrtc.nvrtcSetPCHHeapSize(_HEAP)[0]
