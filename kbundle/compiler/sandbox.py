"""Gives a compiler a private copy of a snapshot to work in, and records the paths that it tries.

The copy has the real tree's links and folders, so `..` leads where it would. The compiler is given
paths under /proc/self/cwd, so the real folder reaches neither `__FILE__` nor line tables.
"""

import os
import shutil
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from kbundle.compiler.source_files import NOTHING, Snapshot, SourceFiles, tidied
from kbundle.model.encoding import digest

HERE = "/proc/self/cwd/"
PRIVATE = f"{HERE}.kbundle/"
ROOT = f"{PRIVATE}root"
"""The path at which the copy has the real tree's `/`."""
_MODIFIED = 315_532_800


class Sandbox:
    """A copy of one snapshot. It becomes the working directory, so a process has one at a time."""

    def __init__(self, scratch: Path, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.scratch = scratch
        """A folder that lasts as long as the worker."""
        self._root = root = os.path.realpath(scratch / "tree")
        shutil.rmtree(root, ignore_errors=True)
        for folder in (*snapshot.folders, snapshot.home):
            os.makedirs(root + folder, exist_ok=True)
        os.chdir(root + snapshot.home)
        for path, target in snapshot.links.items():
            os.symlink(root + target if target.startswith("/") else target, root + path)
        copies: dict[object, str] = {}
        twins = Counter[str]()
        for path, found in snapshot.found.items():
            if found.data is None:
                os.makedirs(root + path, exist_ok=True)
            elif copies.setdefault(found.inode, path) != path:
                os.link(root + copies[found.inode], root + path)
            else:
                Path(root + path).write_bytes(found.data)
                # To GCC's `#pragma once`, files with the same bytes and time are one file.
                modified = _MODIFIED + twins[found.fingerprint]
                twins[found.fingerprint] += 1
                os.utime(root + path, (modified, modified))
        os.makedirs(PRIVATE, exist_ok=True)
        os.symlink(root, ROOT)
        self._renamed: dict[str, str] = {}
        self._substitutes: dict[str, bytes] = {}
        self.forget_reads()

    def path(self, path: str) -> str:
        """Return the compiler's path to a file or folder of the real tree."""
        return ROOT + path if path.startswith("/") else HERE + path

    def private(self, name: str) -> str:
        """Return the compiler's path to a file that kbundle generates."""
        return PRIVATE + name

    def mount(self, name: str, folder: str) -> str:
        """Link a folder from outside the snapshot at a path that is the same on every machine."""
        if not os.path.islink(link := self.private(name)):
            os.symlink(folder, link)
        return link

    def mount_texts(self, prefix: str, texts: Mapping[str, str]) -> str:
        """Mount a folder that has these texts, each at its path. A worker writes it only once."""
        name = f"{prefix}-{digest(dict(texts))[:8]}"
        if not (folder := self.scratch / name).exists():
            for relative, text in texts.items():
                (path := folder / relative).parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text, "latin-1")
        return self.mount(name, str(folder))

    def rename(self, name: str, folder: str) -> str:
        """Give a folder of the real tree a second path, for a compiler that rejects its name."""
        self._renamed[link := self.mount(name, self.path(folder))] = self.path(folder)
        return link

    def substitute(self, contents: Mapping[str, bytes]) -> None:
        """Show compilers these bytes at these real paths, and the real bytes at all others."""
        for path in sorted({*self._substitutes, *contents}, key=lambda path: path in contents):
            real = self.snapshot.found[path].data or b""
            if (data := contents.get(path, real)) != self._substitutes.get(path, real):
                before = (copy := Path(self._root + path)).stat()
                copy.write_bytes(data)
                os.utime(copy, ns=(before.st_atime_ns, before.st_mtime_ns))
        self._substitutes = dict(contents)

    def holds(self, path: str) -> bool:
        """Whether a compiler's path leads into the copy, and not to what kbundle has mounted."""
        return any(
            os.path.isfile(each) and os.path.realpath(each).startswith(f"{self._root}/")
            for each in (path, ROOT + path)
        )

    def read(self, path: str) -> bytes | None:
        """Read a file of the real tree, and record that the outcome depends on it."""
        self.reads.add(path := tidied(path))
        real = os.path.realpath(self.path(path)).removeprefix(self._root)
        found = self.snapshot.found.get(real) if os.path.exists(self.path(path)) else None
        return found.data if found else None

    def texts(self) -> list[bytes]:
        """Return the contents of the snapshot's files that have been read."""
        return [data for path in sorted(self.reads) if (data := self.read(path))]

    def note(self, looked_for: Iterable[str]) -> None:
        """Record the paths that a compiler tried, given as the compiler spelled them."""
        for path in looked_for:
            self.tried.add(path)
            for link, folder in self._renamed.items():
                path = folder + path.removeprefix(link) if path.startswith(link) else path
            if path.startswith(f"{ROOT}/"):
                self.reads.add(tidied(path.removeprefix(ROOT)))
            elif path.startswith(HERE) and not path.startswith(PRIVATE):
                self.reads.add(tidied(path.removeprefix(HERE).lstrip("/")))

    def tried_in(self, folder: str) -> list[str]:
        """Return the paths that a compiler tried inside a folder, relative to that folder."""
        return [path[len(folder) + 1 :] for path in self.tried if path.startswith(f"{folder}/")]

    def note_outside(self, location: str, name: str, *, system: bool) -> None:
        """Record that a compiler tried `location`, outside the copy, under a portable `name`."""
        (self.system_reads if system else self.reads).add(name)
        if name not in self.seen_outside and not (name == location and os.path.exists(ROOT + name)):
            found = self._outside.look(location)
            self.seen_outside[name] = found.fingerprint if found else NOTHING

    def note_absolute(self, path: str) -> None:
        """Record that a compiler tried an absolute path, whose file must come from the snapshot.

        If the copy lacks that path, it is recorded as empty. Should the real tree have a file
        there, the mismatch makes the job run again with that file in its snapshot.
        """
        self.reads.add(path)
        if not os.path.exists(ROOT + path):
            self.seen_outside[path] = NOTHING

    def forget_reads(self) -> None:
        self.tried: set[str] = set()
        """Every path that the compiler tried, as the compiler spelled it."""
        self.reads: set[str] = set()
        self.system_reads: set[str] = set()
        self.seen_outside: dict[str, str] = {}
        self._outside = SourceFiles(Path("/"))

    def shorten_paths(self, log: str) -> str:
        """Rewrite the paths in a compiler's message as the recipe writes them."""
        for prefix in (ROOT, PRIVATE, HERE, f"{os.getcwd()}/", self._root):
            log = log.replace(prefix, "")
        return log
