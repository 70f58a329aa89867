"""Parses the toolkit's heavy headers once for a whole macro sweep, instead of once a candidate.

The swept macros must then be defined after those headers. That is done only for the includes that
open the source, and only if no toolkit header tests those macros. The user's own headers are never
precompiled, so every compile still opens them.
"""

import os
import posixpath
import re
import shutil
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

from cuda.bindings import nvrtc

from kbundle.compiler.jobs import Unit
from kbundle.compiler.sandbox import Sandbox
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
_MOST_FILES = 100
_HEAP = 1 << 30
"""The size of NVRTC's heap for precompiling, which fails if it is small. CUB needs over 300 MB."""


def hoistable(
    unit: Unit, read: Callable[[str], bytes | None], toolkit: tuple[str, ...]
) -> list[str]:
    """Return the headers that can be included ahead of the swept macros, if that is worthwhile."""
    if not unit.constants:
        return []

    headers: list[str] = []
    guards: set[str] = set()
    seen: set[str] = set()

    def follow(path: str) -> bool:
        """Collect the file's opening includes. Return whether it holds nothing else."""
        seen.add(posixpath.normpath(path))
        text = re.sub(rb"\\\r?\n", b"", (read(path) or b"").removeprefix(b"\xef\xbb\xbf"))
        position = 0
        if guard := _GUARD.match(text):
            guards.add(guard[1].decode())
            position = guard.end()
        while (match := _INCLUDE.match(text, position)) and match[2]:
            name, position = os.fsdecode(match[2]), match.end()
            near = [posixpath.dirname(path)] if match[1] == b'"' else []
            paths = (posixpath.join(folder, name) for folder in (*near, *include))
            if own := next((path for path in paths if read(path) is not None), None):
                if posixpath.normpath(own) in seen or len(seen) > _MOST_FILES or not follow(own):
                    return False
            elif _in_toolkit(name, toolkit):
                headers.append(name)
            else:
                return False
        return match is not None

    include = unit.program.include
    follow(unit.program.source)
    if not any(map(_HEAVY.match, headers)):
        return []
    if guards & {*unit.constants, *dict(unit.program.defines)}:
        return []
    if any(map(_RESERVED.match, unit.constants)):
        return []
    return [] if {*unit.constants, *guards} & _tested_macros(toolkit) else headers


def replaces_toolkit_header(unit: Unit, sandbox: Sandbox, toolkit: tuple[str, ...]) -> bool:
    """Whether the compiler has found a file of the user's in place of one of the toolkit's."""
    files = [path for path in sorted(sandbox.reads) if sandbox.read(path) is not None]
    names = (posixpath.relpath(path, folder) for folder in unit.program.include for path in files)
    return any(not name.startswith("..") and _in_toolkit(name, toolkit) for name in names)


def _in_toolkit(name: str, toolkit: tuple[str, ...]) -> bool:
    return any(os.path.isfile(os.path.join(folder, name)) for folder in toolkit)


@cache
def _tested_macros(toolkit: tuple[str, ...]) -> frozenset[str]:
    """Return every name that a header of the toolkit tests or defines."""
    files = {os.path.join(at, n) for top in toolkit for at, _, names in os.walk(top) for n in names}
    texts = (Path(file).read_bytes().replace(b"\\\n", b"") for file in files)
    found = {condition or name for text in texts for condition, name in _TESTED.findall(text)}
    return frozenset(re.findall(r"\w+", b" ".join(found).decode(errors="replace")))


class PrecompiledHeader:
    """A worker's one precompiled header. It is hundreds of megabytes, and valid in one process."""

    _not_found: ClassVar[list[str]] = []
    """The paths that were missing when the header was made. Later compiles do not try them."""

    def __init__(self, sandbox: Sandbox, is_tainted: Callable[[], bool]) -> None:
        self._is_tainted = is_tainted
        self._sandbox, self._folder = sandbox, sandbox.scratch / "precompiled"
        self._creating: Path | None = None

    def options(self, key: Sequence[str]) -> list[str]:
        """Return the options that use the header made under `key`, or that make it."""
        path = self._folder / f"{digest(list(key))}.pch"
        self._creating = None
        if path.exists() and all(self._sandbox.read(other) is None for other in self._not_found):
            return ["--pch-messages=false", f"--use-pch={path}"]
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        if shutil.disk_usage(self._folder).free < 4 * _HEAP or not _reserve_heap():
            return []
        self._creating = path
        return ["--pch-messages=false", f"--create-pch={path}"]

    def finish(self, handle: Any) -> None:
        """Delete the header that a compile just made, if it is broken or holds a user's file."""
        if not self._creating:
            return
        sandbox = self._sandbox
        self._not_found[:] = [path for path in sorted(sandbox.reads) if sandbox.read(path) is None]
        if nvrtc.nvrtcGetPCHCreateStatus(handle)[0] or self._is_tainted():
            self._creating.unlink(missing_ok=True)


@cache
def _reserve_heap() -> bool:
    return not nvrtc.nvrtcSetPCHHeapSize(_HEAP)[0]
