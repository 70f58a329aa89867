"""The base class of the levels of isolation."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from kbundle.isolation.supervisor import Supervisor
from kbundle.model.errors import listing
from kbundle.model.warning import warning

WRITES_KEY = "the workload's `writes`, or give --writes PATH"


class Level:
    """How one run of a workload is isolated. This base isolates nothing, so every write is real."""

    name = "none"
    _advice = "Have the program save outside the folders that cache downloads."

    def __init__(self) -> None:
        self.discarded: list[Path] = []
        """The files whose changes were thrown away. `close` fills this in."""
        self._supervisor: Supervisor | None = None

    def close(self) -> None:
        """Call this when all of the workload's processes have ended."""
        if self._supervisor:
            self._supervisor.stop()

    def denials(self) -> Iterator[str]:
        """Yield a warning that names the denied writes, the latest first, if there were any."""
        denied = without_python_caches(
            reversed(self._supervisor.denied if self._supervisor else {})
        )
        if paths := listing(map(str, denied), most=3):
            yield warning(
                "write-denied",
                f"The dry run was denied writing to {paths}, because what it saves is made up. "
                f"{self._advice} If made-up results may really replace what is there, add the "
                f"path to {WRITES_KEY}.",
            )

    def explain(self, failure: str) -> Iterator[str]:
        """Say how else the isolation may have caused the workload's failure."""
        return iter(())


def without_python_caches(paths: Iterable[Path]) -> list[Path]:
    """Leave out the caches of Python and pytest, which every program writes and none needs."""
    unneeded = "__pycache__", ".pytest_cache", "pytest-cache-files-"
    return [path for path in paths if not any(part.startswith(unneeded) for part in path.parts)]
