"""The files under a recipe's folder, by their paths from there.

Each file is read once, so the bytes that are compiled are the very bytes that were digested, even
if someone saves a file in mid-build.
"""

import hashlib
import os
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from kbundle.model.errors import RecipeError

_NOT_HEADERS = (".py", ".pyc", ".toml", ".json", ".jsonl", ".kbundle", ".cubin", ".md", ".log")
_MAX_GUESSED_SIZE = 4 << 20


@dataclass(frozen=True)
class Snapshot:
    """Every file that compiling one source could open, by path from the recipe's folder."""

    files: Mapping[str, bytes]
    aliases: Mapping[str, str]
    """Paths that lead to the same file as another, which `#pragma once` must see as one."""
    digest: str
    confined: bool
    """False if a file is included by absolute path, and so is read where it lies."""


@dataclass(frozen=True)
class SourceFile:
    path: str
    location: str
    """Where it was read from."""
    data: bytes
    sha256: str


@dataclass(frozen=True)
class Dependencies:
    """The files that one file includes or imports. A scan may find too many, but never too few."""

    paths: tuple[str, ...] = ()
    computed: bool = False
    """Whether it also names one that no scan can tell, as with `#include MACRO`."""
    absolute: bool = False
    """Whether it names one by absolute path."""


class SourceFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = str(folder)
        self._files: dict[str, SourceFile | None] = {}
        self._trees: dict[str, list[str]] = {}

    @classmethod
    def in_memory(cls, contents: Mapping[str, bytes]) -> "SourceFiles":
        """These files and no others."""
        files = cls(Path(os.devnull))
        for path, data in contents.items():
            sha256 = hashlib.sha256(data).hexdigest()
            files._files[path] = SourceFile(path, files.location(path), data, sha256)
        return files

    def location(self, path: str) -> str:
        return os.path.join(self._folder, path)

    def exists(self, path: str) -> bool:
        return self.read(path) is not None

    def read(self, path: str, location: str | None = None) -> SourceFile | None:
        """None if there is no such file. `location` is for a path that a link leads elsewhere."""
        if path not in self._files:
            location = location or self.location(path)
            try:
                data = Path(location).read_bytes() if os.path.isfile(location) else None
            except OSError as error:
                raise RecipeError(f"{location}: cannot read: {error.strerror}.") from None
            if data is None:
                self._files[path] = None
            else:
                sha256 = hashlib.sha256(data).hexdigest()
                self._files[path] = SourceFile(path, location, data, sha256)
        return self._files[path]

    def under(self, folder: str) -> list[str]:
        """Every file below `folder` that could be a header."""
        if folder not in self._trees:
            self._trees[folder] = list(self._walk(folder))
        return self._trees[folder]

    def _walk(self, folder: str) -> Iterator[str]:
        top = self.location(folder)
        for parent, children, names in os.walk(top):
            if "pyvenv.cfg" in names or "CACHEDIR.TAG" in names:
                children.clear()
                continue
            children[:] = [name for name in children if name[0] != "." and name != "kbundle-out"]
            for name in names:
                location = os.path.join(parent, name)
                wanted = not name.endswith(_NOT_HEADERS) and os.path.isfile(location)
                if wanted and os.path.getsize(location) <= _MAX_GUESSED_SIZE:
                    yield posixpath.normpath(posixpath.join(folder, os.path.relpath(location, top)))
