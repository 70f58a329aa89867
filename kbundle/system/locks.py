"""Provides a lock that a forked child finds released, whichever of its parent's threads held it."""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_Given = ParamSpec("_Given")
_Made = TypeVar("_Made")
_all: "weakref.WeakSet[Lock]" = weakref.WeakSet()


class Lock:
    """A reentrant lock that is reset in a forked child."""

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


def once(function: Callable[_Given, _Made]) -> Callable[_Given, _Made]:
    """Cache results as `functools.cache` does, but never let two threads make the same one."""
    cached: Any = functools.cache(function)
    lock = Lock()

    @functools.wraps(function)
    def call(*args: _Given.args, **kwargs: _Given.kwargs) -> _Made:
        with lock:
            made: _Made = cached(*args, **kwargs)
        return made

    return call
