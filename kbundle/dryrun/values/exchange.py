"""How the ranks of a dry run hand each other bytes: through files in a folder that they share.

A wait ends when the other rank's process does, however it ends.
"""

import fcntl
import os
import time
from pathlib import Path
from typing import NamedTuple

from kbundle.dryrun import errors
from kbundle.system.files import write_file

Topic = tuple[str, int]
"""A channel, and the number of a transfer on it."""

_PATIENCE = 1800
"""Seconds. One rank may have to wait while another compiles."""


class Post(NamedTuple):
    label: str
    data: bytes


class Exchange:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held: dict[Path, int] = {}

    def join(self, key: str, rank: int) -> None:
        """Hold a lock for as long as this process lives. A child of a fork does not inherit it."""
        if (path := self._folder / f"{key}-{rank}.alive") not in self._held:
            self._folder.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(".draft")
            self._held[path] = os.open(draft, os.O_WRONLY | os.O_CREAT)
            fcntl.lockf(self._held[path], fcntl.LOCK_EX)
            draft.rename(path)

    def post(self, topic: Topic, rank: int, post: Post) -> None:
        write_file(self._path(topic, rank), post.label.encode() + b"\n" + post.data, durable=False)

    def wait(self, topic: Topic, rank: int, label: str) -> Post:
        path, began, pause = self._path(topic, rank), time.monotonic(), 1e-4
        while not path.exists():
            if self._has_left(topic[0].partition("-")[0], rank) and not path.exists():
                errors.fail(f"rank {rank} ended without its part in this {label}. See its output.")
            if time.monotonic() - began > _PATIENCE:
                errors.fail(f"rank {rank} never came to this {label}. Correct the program.")
            time.sleep(pause := min(pause * 2, 0.02))
        name, _, data = path.read_bytes().partition(b"\n")
        return Post(name.decode(), data)

    def _path(self, topic: Topic, rank: int) -> Path:
        return self._folder / f"{topic[0]}-{topic[1]}-{rank}"

    def _has_left(self, key: str, rank: int) -> bool:
        path = self._folder / f"{key}-{rank}.alive"
        if path in self._held:
            return False
        try:
            with path.open() as file:
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return False
        return True
