"""A folder of byte strings, in groups. It knows nothing of recipes, and never fails a build.

Entries are immutable and appear atomically, so any number of processes can share the folder
without a lock. A damaged or unreadable one is a miss, and an unwritable one is simply not kept.
"""

import hashlib
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from kbundle.model.errors import Error, UsageError
from kbundle.model.sizes import parse_size
from kbundle.system.files import write_file

VARIABLE = "KBUNDLE_CACHE"
LIMIT_VARIABLE = "KBUNDLE_CACHE_SIZE"
_NAME = re.compile(r"\.?[0-9a-f]{32}(\.[0-9a-f]+\.tmp)?")
"""A group, an entry, or the draft of one that a killed build left."""
_CHECKSUM = hashlib.sha256().digest_size

_added: dict[Path, float] = {}
"""Bytes since this process last tidied each cache."""


@dataclass(frozen=True)
class Entry:
    path: str
    size: int
    used: float


@dataclass(frozen=True)
class Cache:
    folder: Path
    limit: int

    @classmethod
    def default(cls) -> "Cache":
        folder = os.environ.get(VARIABLE) or platformdirs.user_cache_dir("kbundle")
        try:
            limit = parse_size(os.environ.get(LIMIT_VARIABLE) or "5 GB")
        except ValueError as error:
            raise UsageError(f"{LIMIT_VARIABLE}: {error}.") from None
        return cls(Path(os.path.abspath(os.path.expanduser(folder))), limit)

    def names(self, group: str) -> list[str]:
        try:
            return sorted(name for name in os.listdir(self._path(group)) if name[0] != ".")
        except OSError:
            return []

    def get(self, group: str, name: str) -> bytes | None:
        path = self._path(group) / name
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        data = stored[_CHECKSUM:]
        if stored[:_CHECKSUM] != _checksum(group, name, data):
            return None
        with suppress(OSError):
            os.utime(path)  # `collect` removes the least recently used.
        return data

    def values(self, group: str) -> Iterator[bytes]:
        return (data for name in self.names(group) if (data := self.get(group, name)) is not None)

    def put(self, group: str, name: str, data: bytes) -> None:
        _added[self.folder] = _added.get(self.folder, math.inf) + len(data)
        with suppress(Error):
            write_file(self._path(group) / name, _checksum(group, name, data) + data, durable=False)

    def entries(self) -> list[Entry]:
        """Only what a cache writes, so whatever else is in the folder is never removed."""
        found = []
        for parent, _, names in os.walk(self.folder / "entries"):
            if not _NAME.fullmatch(os.path.basename(parent)):
                continue
            for name in filter(_NAME.fullmatch, names):
                with suppress(OSError):
                    status = os.stat(path := os.path.join(parent, name))
                    found.append(Entry(path, status.st_size, status.st_mtime))
        return found

    def tidy(self, *, eager: bool) -> None:
        """Get back within the limit, if this process has added to the cache.

        That walks it all. So unless `eager`, it waits for a sixteenth of the limit to be added.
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

    def _path(self, group: str) -> Path:
        return self.folder / "entries" / group[:2] / group


def _checksum(group: str, name: str, data: bytes) -> bytes:
    return hashlib.sha256(f"{group}/{name}/".encode() + data).digest()
