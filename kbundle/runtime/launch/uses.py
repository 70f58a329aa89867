"""Reports each use of a candidate. With nobody listening, a launch pays one truth test."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kbundle.runtime.dispatch.choice import Choice

listeners: list[Callable[[Choice, int], None]] = []
"""The `used` methods of the observers that watch the whole process."""
_this_thread = threading.local()


def note_use(choice: Choice, launches: int) -> None:
    if listeners and not is_muted():
        for listener in listeners[:]:
            listener(choice, launches)


def is_muted() -> bool:
    return getattr(_this_thread, "muted", False)


@contextmanager
def muted() -> Iterator[None]:
    """Hide this thread's launches from every observer."""
    before, _this_thread.muted = is_muted(), True
    try:
        yield
    finally:
        _this_thread.muted = before
