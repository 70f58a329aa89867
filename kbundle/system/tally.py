"""Counts events for `kbundle run --stats`, in one file that every process of a program appends to.

Each event is written at once, so a process that is killed loses nothing. A kernel is counted when
it is first asked for, and never at a launch. The stand-in for nvcc counts too, so this module
imports little.
"""

import os
import time

VARIABLE = "KBUNDLE_STATS"


def is_on() -> bool:
    return VARIABLE in os.environ


def count(jit: str, event: str, amount: float = 1) -> None:
    """Add to one of a JIT's totals. Failing to count never fails the program."""
    if not is_on():
        return
    try:
        with open(os.open(os.environ[VARIABLE], os.O_WRONLY | os.O_APPEND), "w") as file:
            file.write(f"{jit} {event} {amount}\n")
    except OSError:
        return


class Timed:
    """Adds the seconds that its block takes to one of a JIT's totals."""

    def __init__(self, jit: str, event: str) -> None:
        self._jit, self._event = jit, event

    def __enter__(self) -> None:
        self._began = time.monotonic()

    def __exit__(self, *_: object) -> None:
        count(self._jit, self._event, time.monotonic() - self._began)


def totals(path: str) -> dict[str, dict[str, float]]:
    """Sum each JIT's events. A line that a full disk cut short is left out."""
    found: dict[str, dict[str, float]] = {}
    with open(path) as file:
        for jit, event, amount in (line.split()[-3:] for line in file if line.endswith("\n")):
            own = found.setdefault(jit, {})
            own[event] = own.get(event, 0) + float(amount)
    return found
