"""Reads the file system as a compiler started in a recipe's folder would find it.

Paths keep the compiler's spelling, including `..`, since only the operating system knows where that
leads. Each path is read once, so the bytes that are compiled are the bytes that were digested, even
if someone saves a file in mid-build.
"""

import hashlib
import os
import stat
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from kbundle.model.encoding import digest
from kbundle.model.errors import RecipeError
from kbundle.system.files import read_bytes, read_fix

FOLDER, NOTHING = "folder", ""
"""The fingerprints of a folder, and of a path at which there is nothing."""


@dataclass(frozen=True)
class Found:
    """A file or a folder."""

    data: bytes | None
    inode: object
    """Identifies the file, since `#pragma once` must treat two paths to one file as the same."""

    @cached_property
    def fingerprint(self) -> str:
        return FOLDER if self.data is None else hashlib.sha256(self.data).hexdigest()


@dataclass(frozen=True)
class Snapshot:
    """The files, links and folders that it takes to resolve some paths. Keys are real paths."""

    home: str = "/"
    """The recipe's folder."""
    found: Mapping[str, Found] = field(default_factory=dict)
    links: Mapping[str, str] = field(default_factory=dict)
    folders: frozenset[str] = frozenset()
    """The folders that the paths pass through."""

    @cached_property
    def digest(self) -> str:
        found = {path: [item.fingerprint, repr(item.inode)] for path, item in self.found.items()}
        return digest([self.home, found, self.links, sorted(self.folders)])

    def covers(self, other: "Snapshot") -> bool:
        return (
            other.found.keys() <= self.found.keys() | self.folders
            and other.links.keys() <= self.links.keys()
            and other.folders <= self.folders | self.found.keys()
        )


class SourceFiles:
    def __init__(self, folder: Path) -> None:
        self.home = os.path.realpath(folder)
        self._by_path: dict[str, Found | None] = {}
        self._by_inode: dict[object, Found] = {}
        self._routes: dict[str, tuple[str, dict[str, str], set[str]]] = {}

    @classmethod
    def in_memory(cls, contents: Mapping[str, bytes]) -> "SourceFiles":
        """Make a file system that has only these files."""
        files = cls(Path(os.devnull))
        files._by_path = {path: Found(data, path) for path, data in contents.items()}
        return files

    def exists(self, path: str) -> bool:
        return self.read(path) is not None

    def read(self, path: str) -> bytes | None:
        found = self.look(path)
        return found.data if found else None

    def look(self, path: str) -> Found | None:
        if path not in self._by_path:
            self._by_path[path] = self._look(os.path.join(self.home, path))
        return self._by_path[path]

    def snapshot(self, paths: Iterable[str]) -> Snapshot:
        found, links, folders = {}, dict[str, str](), set[str]()
        for path in paths:
            if item := self.look(path):
                real, own_links, own_folders = self.route(path)
                found[real] = item
                links |= own_links
                folders |= own_folders
        return Snapshot(self.home, found, links, frozenset(folders))

    def route(self, path: str) -> tuple[str, dict[str, str], set[str]]:
        """Resolve an existing path to its real path, and the links and folders on the way."""
        if path not in self._routes:
            links, folders = {}, set()
            here, names = "/" if path.startswith("/") else self.home, path.split("/")[::-1]
            while names:
                folders.add(here)
                step = os.path.normpath(os.path.join(here, names.pop()))
                if os.path.islink(step):
                    links[step] = target = os.readlink(step)
                    names += target.split("/")[::-1]
                    step = "/" if target.startswith("/") else here
                here = step
            self._routes[path] = here, links, folders
        return self._routes[path]

    def _look(self, location: str) -> Found | None:
        try:
            status = os.stat(location)
        except (OSError, ValueError):
            return None
        inode = status.st_dev, status.st_ino
        if stat.S_ISDIR(status.st_mode):
            return Found(None, inode)
        if not stat.S_ISREG(status.st_mode):
            return None
        if inode not in self._by_inode:
            try:
                self._by_inode[inode] = Found(read_bytes(Path(location)), inode)
            except OSError as error:
                cause = f"{location}: cannot read: {error.strerror}."
                raise RecipeError(cause, read_fix(error)) from None
        return self._by_inode[inode]


def tidied(path: str) -> str:
    """Remove `.` and repeated slashes from a path. Unlike `normpath`, this keeps `..`."""
    names = [name for name in path.split("/") if name not in ("", ".")]
    return "/" * path.startswith("/") + "/".join(names) or "."
