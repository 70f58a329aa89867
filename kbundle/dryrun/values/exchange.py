"""Passes bytes between the ranks of a dry run, through files in a shared folder.

A file is deleted once it is read. A wait ends when the other rank's process ends, for any reason.
"""

import fcntl
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from kbundle.dryrun import errors

Topic = tuple[str, int]
"""A channel, and the number of a transfer on it."""

_LONGEST_PAUSE = 0.02
"""The longest time between two polls for a post, in seconds."""


class Post(NamedTuple):
    label: str
    data: bytes


class Exchange:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held: dict[Path, int] = {}

    def join(self, key: str, rank: int) -> None:
        """Show the other ranks that this rank is alive, by holding a lock until the process ends.

        A forked child does not inherit the lock.
        """
        if (path := self._folder / f"{key}-{rank}.alive") not in self._held:
            self._folder.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(".draft")
            self._held[path] = os.open(draft, os.O_WRONLY | os.O_CREAT)
            fcntl.lockf(self._held[path], fcntl.LOCK_EX)
            draft.rename(path)

    def post(self, topic: Topic, rank: int, readers: Iterable[int], post: Post) -> None:
        """Send a post to these readers.

        Each reader gets its own hard link to one file, which disappears when the last has read it.
        """
        draft = self._path(topic, rank, "draft")
        draft.write_bytes(post.label.encode() + b"\n" + post.data)
        for reader in readers:
            os.link(draft, self._path(topic, rank, reader))
        draft.unlink()

    def take(
        self,
        topic: Topic,
        reader: int,
        ranks: Iterable[int],
        label: str,
        timeout: Callable[[], float],
    ) -> list[Post]:
        """Wait for these ranks' posts. `timeout` gives the seconds that all of them may take."""
        posts, began, pause = [], time.monotonic(), 1e-4
        for rank in ranks:
            path = self._path(topic, rank, reader)
            while not path.exists():
                if self._has_left(topic[0].partition("-")[0], rank) and not path.exists():
                    errors.fail(
                        f"rank {rank} ended without its part in this {label}.",
                        "See that rank's output for why it ended.",
                    )
                if pause == _LONGEST_PAUSE and time.monotonic() - began > (limit := timeout()):
                    errors.fail(
                        f"rank {rank} did not come to this {label} within the process group's "
                        f"timeout of {limit:g} s.",
                        "If it hangs, correct the program. If it was still compiling, give the "
                        "process group a longer `timeout`.",
                    )
                time.sleep(pause := min(pause * 2, _LONGEST_PAUSE))
            name, _, data = path.read_bytes().partition(b"\n")
            path.unlink()
            posts.append(Post(name.decode(), data))
        return posts

    def _path(self, topic: Topic, rank: int, reader: int | str) -> Path:
        return self._folder / f"{topic[0]}-{topic[1]}-{rank}-{reader}"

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
