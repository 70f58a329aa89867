"""A lock that a forked child finds open, whichever of its parent's threads held it."""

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


def once(function: Callable[_Given, _Made]) -> Callable[_Given, _Made]:
    """As `functools.cache`, which lets two threads each make and keep a result of their own."""
    cached: Any = functools.cache(function)
    lock = Lock()

    @functools.wraps(function)
    def call(*args: _Given.args, **kwargs: _Given.kwargs) -> _Made:
        with lock:
            made: _Made = cached(*args, **kwargs)
        return made

    return call
