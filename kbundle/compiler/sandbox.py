"""A private copy of a snapshot for a compiler to work in.

The compiler is given paths under /proc/self/cwd, so the real folder reaches neither `__FILE__`
nor line tables. And since nobody else opens these files, access times tell which ones it read,
whichever compiler it is and whether or not it succeeded.
"""

import os
import posixpath
import shutil
from pathlib import Path

from kbundle.compiler.source_files import Snapshot

HERE = "/proc/self/cwd/"
_PRIVATE = ".kbundle"
_UNREAD, _MODIFIED = 0, 315_532_800


class Sandbox:
    """Makes itself the working directory, so a process has one at a time."""

    def __init__(self, scratch: Path, snapshot: Snapshot, include: tuple[str, ...]) -> None:
        self.snapshot = snapshot
        self.scratch = scratch
        """A folder that lasts as long as the worker."""
        shutil.rmtree(scratch / "tree", ignore_errors=True)
        climb = max(path.split("/").count("..") for path in (*snapshot.files, *include, "."))
        root = scratch.joinpath("tree", *["_"] * climb)
        (root / _PRIVATE).mkdir(parents=True)
        os.chdir(root)
        for folder in include:
            os.makedirs(_inside(folder), exist_ok=True)
        for path, data in snapshot.files.items():
            copy = Path(_inside(path))
            copy.parent.mkdir(parents=True, exist_ok=True)
            if path in snapshot.aliases:
                copy.hardlink_to(_inside(snapshot.aliases[path]))
            else:
                copy.write_bytes(data)

    def path(self, path: str) -> str:
        """The compiler's path to one of the snapshot's files or folders."""
        return HERE + _inside(path)

    def private(self, name: str) -> str:
        """The compiler's path to a file that kbundle generates."""
        return f"{HERE}{_PRIVATE}/{name}"

    def mount(self, name: str, folder: str) -> str:
        """A name, the same on every machine, for a folder outside the snapshot."""
        if not os.path.islink(link := self.private(name)):
            os.symlink(folder, link)
        return link

    def shorten_paths(self, log: str) -> str:
        """A compiler's message with the paths as the recipe writes them."""
        for prefix in (f"{HERE}{_PRIVATE}/root", f"{HERE}{_PRIVATE}/", HERE, f"{os.getcwd()}/"):
            log = log.replace(prefix, "")
        return log

    def forget_reads(self) -> None:
        for path in self.snapshot.files:
            os.utime(_inside(path), (_UNREAD, _MODIFIED))

    def reads(self, source: str) -> tuple[str, ...]:
        """The files opened since `forget_reads`. All of them, where that cannot be told."""
        files = self.snapshot.files
        opened = tuple(path for path in files if os.stat(_inside(path)).st_atime != _UNREAD)
        return opened if source in opened and self.snapshot.confined else tuple(files)


def _inside(path: str) -> str:
    return f"{_PRIVATE}/root{path}" if posixpath.isabs(path) else path
