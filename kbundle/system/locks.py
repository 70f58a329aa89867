"""A lock that a forked child finds open, whichever of its parent's threads held it."""

import os
import threading
import weakref

_all: "weakref.WeakSet[Lock]" = weakref.WeakSet()


class Lock:
    """Reentrant."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _all.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def _reopen() -> None:
    for lock in _all:
        lock._lock = threading.RLock()


os.register_at_fork(after_in_child=_reopen)
