"""Locates kbundle's cache, and keeps it within its size limit."""

import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from kbundle.model.errors import SpellingError, UsageError
from kbundle.model.sizes import parse_size
from kbundle.system.entries import Entries

VARIABLE = "KBUNDLE_CACHE"
LIMIT_VARIABLE = "KBUNDLE_CACHE_SIZE"
_NAME = re.compile(r"\.?[0-9a-f]{32}(\.[0-9a-f]+\.tmp)?")
"""Matches the name of a group, of an entry, or of a temporary file that a killed build left."""

_added: dict[Path, float] = {}
"""For each cache, the bytes that this process has added since it last tidied that cache."""


@dataclass(frozen=True)
class Entry:
    path: str
    size: int
    used: float


class Cache(Entries):
    def __init__(self, folder: Path, limit: int) -> None:
        super().__init__(str(folder / "entries"))
        self.folder, self.limit = folder, limit

    @classmethod
    def default(cls) -> "Cache":
        folder = os.environ.get(VARIABLE) or platformdirs.user_cache_dir("kbundle")
        try:
            limit = parse_size(os.environ.get(LIMIT_VARIABLE) or "5 GB")
        except SpellingError as error:
            raise UsageError(f"{LIMIT_VARIABLE}: {error.cause}", error.fix) from None
        return cls(Path(os.path.abspath(os.path.expanduser(folder))), limit)

    def put(self, group: str, name: str, data: bytes) -> None:
        _added[self.folder] = _added.get(self.folder, math.inf) + len(data)
        super().put(group, name, data)

    def entries(self) -> list[Entry]:
        """List the cache's entries. Other files in the folder are skipped, so none is removed."""
        found = []
        for parent, _, names in os.walk(self.root):
            if not _NAME.fullmatch(os.path.basename(parent)):
                continue
            for name in filter(_NAME.fullmatch, names):
                with suppress(OSError):
                    status = os.stat(path := os.path.join(parent, name))
                    found.append(Entry(path, status.st_size, status.st_mtime))
        return found

    def tidy(self, *, eager: bool) -> None:
        """Shrink the cache to its limit, if this process has added to it.

        This walks the whole cache. Unless `eager` is set, it therefore runs after the process's
        first addition, and then only once a sixteenth of the limit has been added.
        """
        if _added.get(self.folder, 0) > (0 if eager else self.limit / 16):
            self.collect(self.limit)
            _added[self.folder] = 0

    def collect(self, limit: int) -> list[Entry]:
        """Remove the least recently used entries until the rest fit in `limit` bytes."""
        entries = sorted(self.entries(), key=lambda entry: entry.used)
        excess = sum(entry.size for entry in entries) - limit
        removed = []
        for entry in entries:
            if excess <= 0 and limit:
                break
            with suppress(OSError):
                os.unlink(entry.path)
                removed.append(entry)
                excess -= entry.size
                os.rmdir(os.path.dirname(entry.path))
        return removed
