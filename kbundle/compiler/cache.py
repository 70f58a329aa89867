"""A folder of byte strings, in groups. It knows nothing of recipes, and never fails a build.

Entries are immutable and appear atomically, so any number of processes can share the folder
without a lock. A damaged or unreadable one is a miss, and an unwritable one is simply not kept.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from kbundle.model.errors import Error
from kbundle.model.files import write_file

VARIABLE = "KBUNDLE_CACHE"
_CHECKSUM = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Cache:
    folder: Path

    @classmethod
    def default(cls) -> "Cache":
        folder = os.environ.get(VARIABLE) or platformdirs.user_cache_dir("kbundle")
        return cls(Path(os.path.abspath(os.path.expanduser(folder))))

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
            os.utime(path)  # Collection goes by last use.
        return data

    def values(self, group: str) -> Iterator[bytes]:
        return (data for name in self.names(group) if (data := self.get(group, name)) is not None)

    def put(self, group: str, name: str, data: bytes) -> None:
        with suppress(Error):
            write_file(self._path(group) / name, _checksum(group, name, data) + data, durable=False)

    def _path(self, group: str) -> Path:
        return self.folder / "entries" / group[:2] / group


def _checksum(group: str, name: str, data: bytes) -> bytes:
    return hashlib.sha256(f"{group}/{name}/".encode() + data).digest()
