"""`run --stats`: runs a served program, and sums up what all its processes got from the bundle."""

import json
import os
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kbundle.model.errors import Error, UsageError
from kbundle.model.records import encoded
from kbundle.system import parenting, tally
from kbundle.system.files import write_file

_OPENING = b'{\n "total": {'
"""How a file of these figures begins."""


@dataclass(frozen=True)
class Counts:
    """A kernel or a build counts once in each process that asks for it, and not at each launch."""

    hits: int
    inexact: int
    """Calls that got correct code which was compiled for other arguments."""
    misses: int
    traced: int
    """Graphs and kernels that the JIT traced, since it got no host code for them."""
    serving_seconds: float
    compiling_seconds: float

    @classmethod
    def of(cls, events: Mapping[str, float]) -> "Counts":
        hits, inexact, misses, traced = (
            int(events.get(name, 0)) for name in ("hit", "inexact", "miss", "traced")
        )
        serving, compiling = (round(events.get(name, 0.0), 3) for name in ("serving", "compiling"))
        return cls(hits, inexact, misses, traced, serving, compiling)


@dataclass(frozen=True)
class StatsReport:
    total: Counts
    jits: dict[str, Counts]
    seconds: float
    """How long the program ran."""
    status: int
    """The program's exit status, or the negated number of the signal that ended it."""


def run_counting(command: Sequence[str], environment: Mapping[str, str]) -> StatsReport:
    try:
        file = tempfile.NamedTemporaryFile(prefix="kbundle-stats-")  # noqa: SIM115
    except OSError as error:
        cause = f"--stats has no temporary file to count in: {error.strerror}."
        raise Error(cause, "Set TMPDIR to a folder that can be written.") from None
    with file:
        began = time.monotonic()
        status = parenting.run_to_end(command, {**environment, tally.VARIABLE: file.name})
        seconds, events = round(time.monotonic() - began, 3), tally.totals(file.name)
    total = sum(map(Counter, events.values()), Counter[str]())
    jits = {jit: Counts.of(events[jit]) for jit in sorted(events)}
    return StatsReport(Counts.of(total), jits, seconds, status)


def write_stats(path: Path, report: StatsReport | None) -> None:
    """Write the figures, or an empty file for none. Only earlier figures are ever replaced."""
    if str(path) == "-":
        raise UsageError("--stats-json -: standard output is the program's.", "Name a file.")
    if os.path.isfile(path) and not _holds_stats(path):
        cause = f"--stats-json: {path} exists and holds something else, so it is left alone."
        raise UsageError(cause, "Name a new file.")
    write_file(path, json.dumps(encoded(report), indent=1).encode() if report else b"")


def _holds_stats(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(_OPENING)) in (b"", _OPENING)
    except OSError:
        return False
