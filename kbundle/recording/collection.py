"""`record`: collects the stable hashes of what a block of code launches."""

from collections.abc import Iterator
from contextlib import contextmanager

from kbundle.runtime.dispatch.choice import Choice
from kbundle.runtime.launch.resolver import Observer


class Recording:
    """What was launched, warmed or prepared while a `record()` block was open."""

    def __init__(self) -> None:
        self._collector = _Collector()

    @property
    def hashes(self) -> frozenset[str]:
        return frozenset(self._collector.hashes)


class _Collector(Observer):
    def __init__(self) -> None:
        self.hashes: set[str] = set()

    def used(self, choice: Choice, launches: int) -> None:
        self.hashes.add(choice.variant.candidate.hash)


@contextmanager
def record() -> Iterator[Recording]:
    """Collect the stable hash of every launch, on every thread and device. Blocks may overlap."""
    recording = Recording()
    with recording._collector.watching():
        yield recording
