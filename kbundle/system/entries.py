"""Stores byte strings in a folder, in groups. It knows nothing of recipes, and fails no build.

Entries appear atomically, so any number of processes can share the folder without a lock. A damaged
or unreadable entry is a miss, and an entry that cannot be written is not kept. The stand-in for
nvcc reads entries as it starts, so this module imports little.
"""

from __future__ import annotations

import hashlib
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_CHECKSUM = hashlib.sha256().digest_size


class Entries:
    def __init__(self, root: str) -> None:
        self.root = root

    def names(self, group: str) -> list[str]:
        try:
            return sorted(name for name in os.listdir(self._path(group)) if name[0] != ".")
        except OSError:
            return []

    def get(self, group: str, name: str) -> bytes | None:
        data = None
        try:
            with open(path := self._path(group, name), "rb") as file:
                checksum, stored = file.read(_CHECKSUM), file.read()
            if checksum == _checksum(group, name, stored):
                data = stored
                os.utime(path)  # The least recently used are the first to be removed.
        except OSError:
            pass
        return data

    def values(self, group: str) -> Iterator[bytes]:
        return (data for name in self.names(group) if (data := self.get(group, name)) is not None)

    def put(self, group: str, name: str, data: bytes) -> None:
        try:
            os.makedirs(self._path(group), exist_ok=True)
            replace_file(self._path(group, name), _checksum(group, name, data) + data)
        except OSError:
            return

    def _path(self, group: str, *name: str) -> str:
        return os.path.join(self.root, group[:2], group, *name)


def replace_file(path: str, data: bytes, mode: int = 0o666) -> None:
    """Write a file atomically, so a reader sees the whole old or new file. Raises OSError."""
    folder, name = os.path.split(path)
    draft = os.path.join(folder, f".{name[:200]}.{os.urandom(6).hex()}.tmp")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        try:
            file.write(data)
            file.flush()
            os.replace(draft, path)
        except BaseException:
            os.unlink(draft)
            raise


def _checksum(group: str, name: str, data: bytes) -> bytes:
    checksum = hashlib.sha256(f"{group}/{name}/".encode())
    checksum.update(data)
    return checksum.digest()
