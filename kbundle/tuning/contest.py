"""One bucket's contest on a GPU: rule out, check, then race."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from numpy.typing import NDArray

from kbundle.model.errors import ArgumentError, DriverError, KernelMissingError, TuningError
from kbundle.model.recipe import Tolerance
from kbundle.runtime.calls import Call
from kbundle.runtime.dispatch import Choice
from kbundle.runtime.driver import Gpu
from kbundle.runtime.resolver import Operation, Resolution, Resolver
from kbundle.tuning.limits import Limits
from kbundle.tuning.outputs import fresh_nans, mismatch
from kbundle.tuning.race import Standing, race
from kbundle.tuning.track import Track, Watchdog


class Steward(Protocol):
    def status(self, text: str) -> None: ...

    def poisoned(self, choice: Choice, reason: str) -> None:
        """The candidate has made the context unusable. This may come from another thread."""


class _Refused(Exception):
    """A candidate cannot run this call, and has done no harm."""


class Contest:
    def __init__(
        self,
        resolver: Resolver,
        call: Call,
        operation: Operation | None,
        tolerance: Tolerance | None,
        limits: Limits,
        steward: Steward,
    ) -> None:
        assert isinstance(call.device, Gpu)
        self._gpu = call.device
        self._resolver, self._call, self._operation = resolver, call, operation
        self._tolerance, self._limits, self._steward = tolerance, limits, steward
        self._watchdog = Watchdog(limits.patience)
        self._before: dict[int, NDArray[Any]] = {}
        self._reference: dict[int, NDArray[Any]] | None = None
        self.disqualified: dict[Choice, str] = {}
        self.unreached = 0
        """Candidates that the budget left no time for."""

    def hold(self, choices: list[Choice]) -> list[tuple[Choice, Standing]]:
        """The candidates that gave the right answer, the fastest first."""
        # A fault that the workload has already caused must surface here, and not be blamed below.
        self._gpu.synchronize()
        self._track, self._began = Track(self._gpu, self._call.stream), time.monotonic()
        runs: dict[Choice, Callable[[], object]] = {}
        try:
            with self._watchdog, self._gpu.recycling():
                for number, choice in enumerate(choices):
                    # Half of the time is kept for the race itself.
                    if runs and self._spent() > self._limits.budget / 2:
                        break
                    self._steward.status(f"checking {number + 1} of {len(choices)}")
                    try:
                        runs[choice] = self._qualify(choice)
                    except _Refused as refusal:
                        self.disqualified[choice] = str(refusal)
                self.unreached = len(choices) - len(runs) - len(self.disqualified)
                return self._race(runs) if runs else []
        finally:
            with suppress(DriverError):
                self._track.restore()
                self._gpu.synchronize()

    def _race(self, runs: dict[Choice, Callable[[], object]]) -> list[tuple[Choice, Standing]]:
        field = list(runs)

        def on_heat(standings: list[Standing]) -> None:
            left = f"{len(standings)} of {len(field)} left"
            self._steward.status(f"{left}, best {standings[0].time:.1f} us")

        try:
            standings = race(
                len(field),
                lambda number: self._time(field[number], runs[field[number]]),
                lambda: self._spent() > self._limits.budget,
                on_heat,
            )
        except _Refused as refusal:
            raise TuningError(
                f"A candidate of {self._call.rules.name} ran once, then {refusal}."
            ) from None
        return [(field[standing.contestant], standing) for standing in standings]

    def _qualify(self, choice: Choice) -> Callable[[], object]:
        """Run a candidate once, which also warms it up, and check what it wrote."""
        resolution = Resolution(self._resolver, self._call, choice, None)
        run: Callable[[], object]
        try:
            if self._operation:
                run = partial(self._operation, choice.variant.candidate.params)
            else:
                run = partial(resolution.plan().launch, self._call.values, self._call.stream)
        except ArgumentError as error:
            raise _Refused(f"cannot take the call: {error}") from None
        self._track.restore()
        self._track.protect_arguments(self._call, choice, all_arrays=bool(self._operation))
        self._track.protect_variables(resolution.load().module)
        if len(self._before) < len(self._track.regions):
            self._before = {id(region): data for region, data in self._track.contents()}
        self._time(choice, run)
        self._judge()
        return run

    def _judge(self) -> None:
        outputs = {}
        for region, found in self._track.contents():
            if count := fresh_nans(found, self._before[id(region)]):
                raise _Refused(f"wrote {count} NaNs to {region.name}")
            if self._reference is None:
                outputs[id(region)] = found
            elif (expected := self._reference.get(id(region))) is not None and (
                how := mismatch(found, expected, region.array.dtype, self._tolerance)
            ):
                raise _Refused(f"wrong result: {region.name} {how}")
        if self._reference is None:
            self._reference = outputs

    def _time(self, choice: Choice, run: Callable[[], object]) -> float:
        hung = f"hung for {self._limits.patience:g} s"
        with self._watchdog.watching(lambda: self._steward.poisoned(choice, hung)):
            try:
                return self._track.time(run)
            except (ArgumentError, KernelMissingError) as error:
                raise _Refused(f"cannot take the call: {error}") from None
            except (DriverError, RuntimeError) as error:
                # Inside an operation, another library may be the first to meet a fault.
                if (fault := self._fault()) is None:
                    if isinstance(error, DriverError):
                        raise _Refused(f"failed to launch: {error}") from None
                    raise
        self._steward.poisoned(choice, f"faulted: {fault}")
        raise TuningError(
            f"{choice.variant.candidate} faulted, and this process can no longer use the GPU: "
            f"{fault} It is left out from now on, so run the program again."
        )

    def _fault(self) -> DriverError | None:
        try:
            self._gpu.synchronize()
        except DriverError as error:
            return error
        return None

    def _spent(self) -> float:
        return max(time.monotonic() - self._began, self._track.microseconds / 1e6)
