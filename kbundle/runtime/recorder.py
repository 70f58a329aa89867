"""Collects launched candidates. With no collection open, a launch pays one truth test."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from kbundle.runtime.dispatch import Choice


class Sink(Protocol):
    def add(self, choice: Choice, launches: int) -> None: ...


sinks: list[Sink] = []
_this_thread = threading.local()


class Recording:
    """What was launched, warmed or prepared while a `record()` block was open."""

    def __init__(self) -> None:
        self._collector = _Collector()

    @property
    def hashes(self) -> frozenset[str]:
        return frozenset(self._collector.hashes)


class _Collector:
    def __init__(self) -> None:
        self.hashes: set[str] = set()

    def add(self, choice: Choice, launches: int) -> None:
        self.hashes.add(choice.variant.candidate.hash)


@contextmanager
def record() -> Iterator[Recording]:
    """Collect the stable hash of every launch, on every thread and device. Blocks may overlap."""
    recording = Recording()
    sinks.append(recording._collector)
    try:
        yield recording
    finally:
        sinks.remove(recording._collector)


def note(choice: Choice, launches: int) -> None:
    """Tell the open collections that a candidate is needed."""
    if sinks and not is_muted():
        for sink in sinks[:]:
            sink.add(choice, launches)


def is_muted() -> bool:
    return getattr(_this_thread, "muted", False)


@contextmanager
def muted() -> Iterator[None]:
    """Hide this thread's launches from every collection."""
    before, _this_thread.muted = is_muted(), True
    try:
        yield
    finally:
        _this_thread.muted = before
