"""`record`: collects the stable hashes of what a block of code launches."""

from collections.abc import Iterator
from contextlib import contextmanager

from kbundle.runtime.launch.uses import listening


class Recording:
    """What was launched, warmed or prepared while a `record()` block was open."""

    def __init__(self) -> None:
        self._hashes: set[str] = set()

    @property
    def hashes(self) -> frozenset[str]:
        return frozenset(self._hashes)


@contextmanager
def record() -> Iterator[Recording]:
    """Collect the stable hash of every launch, on every thread and device. Blocks may overlap."""
    recording = Recording()
    with listening(lambda choice, _: recording._hashes.add(choice.variant.candidate.hash)):
        yield recording
