"""Reports each use of a candidate. With nobody listening, a launch pays one truth test."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kbundle.runtime.dispatch.choice import Choice

listeners: list[Callable[[Choice, int], None]] = []
"""Each is called with a choice and a count: 1 for a launch, and 0 for a warm or a prepare."""
_this_thread = threading.local()


def note_use(choice: Choice, launches: int) -> None:
    if listeners and not is_muted():
        for listener in listeners[:]:
            listener(choice, launches)


@contextmanager
def listening(listener: Callable[[Choice, int], None]) -> Iterator[None]:
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)


def is_muted() -> bool:
    return getattr(_this_thread, "muted", False)


@contextmanager
def muted() -> Iterator[None]:
    """Hide this thread's launches from the listeners and the tuner."""
    before, _this_thread.muted = is_muted(), True
    try:
        yield
    finally:
        _this_thread.muted = before
