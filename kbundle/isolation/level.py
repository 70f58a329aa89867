"""What every level of isolation has in common."""

from collections.abc import Iterable, Iterator
from pathlib import Path

WRITES_KEY = "the workload's `writes`, or give --writes PATH"


class Level:
    """How one run of a workload is isolated. This base isolates nothing, so every write is real."""

    name = "none"

    def __init__(self) -> None:
        self.discarded: list[Path] = []
        """The files that the workload changed in vain. They are known once this is closed."""

    def close(self) -> None:
        """Call this when all of the workload's processes have ended."""

    def explain(self, failure: str) -> Iterator[str]:
        """Say how the isolation may have caused the workload's failure."""
        return iter(())

    def _discard(self, paths: Iterable[Path]) -> None:
        # Every Python program writes bytecode, and none needs it.
        self.discarded = [path for path in paths if "__pycache__" not in path.parts]
