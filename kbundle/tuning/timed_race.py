"""Runs a race on a GPU, within a time budget, among candidates that may fault or hang."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, Protocol, TypeVar

from kbundle.model.candidates import describe
from kbundle.model.code import Variant
from kbundle.model.encoding import digest
from kbundle.model.errors import ArgumentError, DriverError, KernelMissingError, TuningError
from kbundle.model.winners import Config, TuningKey
from kbundle.runtime.devices.driver import Gpu
from kbundle.tuning.limits import Limits
from kbundle.tuning.race import Standing, race
from kbundle.tuning.records import Result
from kbundle.tuning.timer import Timer, Watchdog


@dataclass(frozen=True, eq=False)
class RaceCandidate:
    """A candidate in a race."""

    variant: Variant
    tune: Config
    launch_rules: tuple[str, ...]
    """The settings, such as the grid's expressions, that also decide whether its code faults."""

    @cached_property
    def digest(self) -> str:
        function = self.variant.function
        return digest([self.tune, function.identity or function.code, self.launch_rules])[:8]


E = TypeVar("E", bound=RaceCandidate)
Measure = Callable[[], float]


class TuningListener(Protocol):
    def status(self, text: str) -> None: ...

    def warn(self, name: str, text: str) -> None:
        """Report a named warning about the race in progress."""

    def poisoned(self, contender: RaceCandidate, reason: str) -> None:
        """Report a candidate that faulted or hung, and so made the CUDA context unusable.

        A hang is reported from another thread.
        """


class Refused(Exception):
    """A candidate cannot run this call, and has done no harm."""


class TimedRace(ABC, Generic[E]):
    """The base of all races. A subclass lists the candidates, and says how each is run."""

    key: TuningKey
    space: str
    """A digest of the possible candidates, so that adding one calls for a new race."""
    compiler: str
    """The tools that compiled the candidates. It may be set only once those are compiled."""

    def __init__(self, gpu: Gpu, stream: int, limits: Limits, listener: TuningListener) -> None:
        self.gpu, self.stream = gpu, stream
        self._limits, self._listener = limits, listener
        self._watchdog = Watchdog(limits.patience)
        self.disqualified: dict[E, str] = {}
        self.unreached = 0
        """The number of candidates that the budget left no time for."""

    def run(self, contenders: list[E]) -> list[tuple[E, Standing]]:
        """Check and time the candidates, and return those that qualified, the fastest first."""
        # A fault that the workload has already caused must surface here, so that no candidate is
        # blamed for it.
        self.gpu.synchronize()
        self._began, self._timer = time.monotonic(), Timer(self.gpu, self.stream)
        measures: dict[E, Measure] = {}
        try:
            with self._watchdog:
                for number, contender in enumerate(contenders):
                    # Half of the time is kept for the race itself.
                    if measures and self._spent() > self._limits.budget / 2:
                        break
                    self._listener.status(f"checking {number + 1} of {len(contenders)}")
                    try:
                        measures[contender] = self._qualify(contender)
                    except Refused as refusal:
                        self.disqualified[contender] = str(refusal)
                self.unreached = len(contenders) - len(measures) - len(self.disqualified)
                return self._race(measures) if measures else []
        finally:
            with suppress(DriverError):
                self._timer.restore()
                self.gpu.synchronize()

    def warn_of_risks(self, finishers: int) -> None:
        """Warn of each reason not to trust the winner. `finishers` counts those that qualified."""
        if self.unreached:
            self._listener.warn(
                "budget-exhausted",
                f"the budget ran out with {self.unreached} of its candidates untried. "
                "Run `kbundle tune --retune` with a higher --budget.",
            )
        if count := len(self._timer.host_bound):
            self._listener.warn(
                "host-time-included",
                f"the times of {count} of its candidates include the host's, since the GPU had "
                "to wait for Python. Do not synchronise or run slow code between its launches.",
            )

    @abstractmethod
    def contenders(self) -> list[E]:
        """Return the candidates that are valid for the call and can be launched, in order."""

    @abstractmethod
    def winner_is_current(self, result: Result) -> bool:
        """Whether an earlier race's winner is still a candidate, with the same code."""

    @abstractmethod
    def _qualify(self, contender: E) -> Measure:
        """Run a candidate once, to check it and warm it up, and return a function that times it.

        Raises `Refused` to disqualify the candidate.
        """

    def _race(self, measures: dict[E, Measure]) -> list[tuple[E, Standing]]:
        field = list(measures)

        def on_heat(standings: list[Standing]) -> None:
            left, best = f"{len(standings)} of {len(field)} left", standings[0]
            leader = describe(field[best.contestant].tune)
            self._listener.status(f"{left}, {best.time:.1f} us by {leader}")

        try:
            standings = race(
                len(field),
                lambda number: self._timer.without_host(measures[field[number]]),
                lambda: self._spent() > self._limits.budget,
                on_heat,
            )
        except Refused as refusal:
            kernel = field[0].variant.candidate.kernel
            raise TuningError(
                f"A candidate of {kernel} ran once, then {str(refusal).rstrip('.')}.",
                "A race repeats the call many times. Make it safe to repeat, then tune again.",
            ) from None
        return [(field[standing.contestant], standing) for standing in standings]

    def _time(self, contender: E, run: Callable[[], object]) -> float:
        hung = f"hung for {self._limits.patience:g} s"
        with self._watchdog.watching(lambda: self._listener.poisoned(contender, hung)):
            try:
                return self._timer.time(run)
            except (ArgumentError, KernelMissingError) as error:
                raise Refused(f"cannot take the call: {error}") from None
            except (DriverError, RuntimeError) as error:
                # Inside an operation, another library may be the first to meet a fault.
                if (fault := self._fault()) is None:
                    if isinstance(error, DriverError):
                        raise Refused(f"failed to launch: {error.cause}") from None
                    raise
        self._listener.poisoned(contender, f"faulted: {fault.cause}")
        raise TuningError(
            f"{contender.variant.candidate} faulted, and this process can no longer use the GPU: "
            f"{fault.cause}",
            "It is left out from now on, so run the program again.",
        )

    def _fault(self) -> DriverError | None:
        try:
            self.gpu.synchronize()
        except DriverError as error:
            return error
        return None

    def _spent(self) -> float:
        return max(time.monotonic() - self._began, self._timer.microseconds / 1e6)
