"""Tunes one bucket on a GPU: rule out, check, then race."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from numpy.typing import NDArray

from kbundle.model.candidates import describe
from kbundle.model.errors import ArgumentError, DriverError, KernelMissingError, TuningError
from kbundle.model.recipe import Tolerance
from kbundle.runtime.arguments.arrays import Array
from kbundle.runtime.arguments.calls import Call
from kbundle.runtime.arguments.foreign import adopt
from kbundle.runtime.devices.driver import Gpu
from kbundle.runtime.dispatch.choice import Choice
from kbundle.runtime.launch.resolver import Operation, Resolution, Resolver
from kbundle.tuning.limits import Limits
from kbundle.tuning.outputs import fresh_nans, identical, mismatch
from kbundle.tuning.race import Standing, race
from kbundle.tuning.timer import Region, Timer, Watchdog

_OPERATION_FLUSHES = 4
"""An operation's Python runs between the events, so the GPU needs more work to hide it behind."""


class TuningListener(Protocol):
    def status(self, text: str) -> None: ...

    def poisoned(self, choice: Choice, reason: str) -> None:
        """The candidate has made the context unusable. This may come from another thread."""


class _Refused(Exception):
    """A candidate cannot run this call, and has done no harm."""


@dataclass(frozen=True)
class _Output:
    name: str
    array: Array
    before: NDArray[Any] | None
    """None for an array that an operation made and returned."""

    def refuse_nans(self, found: NDArray[Any]) -> None:
        if count := fresh_nans(found, self.before):
            raise _Refused(f"wrote {count} NaN{'s' * (count > 1)} to {self.name}")


class BucketTuning:
    def __init__(
        self,
        resolver: Resolver,
        call: Call,
        operation: Operation | None,
        tolerance: Tolerance | None,
        limits: Limits,
        listener: TuningListener,
    ) -> None:
        assert isinstance(call.device, Gpu)
        self._gpu = call.device
        self._resolver, self._call, self._operation = resolver, call, operation
        self._tolerance, self._limits, self._listener = tolerance, limits, listener
        self._watchdog = Watchdog(limits.patience)
        self._arguments: list[Region] = []
        self._before: dict[Region, NDArray[Any]] = {}
        self._reference: dict[str, NDArray[Any]] | None = None
        self.disqualified: dict[Choice, str] = {}
        self.unreached = 0
        """Candidates that the budget left no time for."""
        self.dissenters = 0
        """Candidates whose output differed from the reference's."""
        self.blind = False
        """The reference changed nothing, so a candidate that does nothing would pass too."""

    def run(self, choices: list[Choice]) -> list[tuple[Choice, Standing]]:
        """The candidates that gave the right answer, the fastest first."""
        # A fault that the workload has already caused must surface here, and not be blamed below.
        self._gpu.synchronize()
        self._began, flushes = time.monotonic(), _OPERATION_FLUSHES if self._operation else 1
        self._timer = Timer(self._gpu, self._call.stream, flushes)
        runs: dict[Choice, Callable[[], object]] = {}
        try:
            with self._watchdog, self._gpu.recycling() as spare:
                for number, choice in enumerate(choices):
                    # Half of the time is kept for the race itself.
                    if runs and self._spent() > self._limits.budget / 2:
                        break
                    self._listener.status(f"checking {number + 1} of {len(choices)}")
                    # A reused workspace would still hold the previous candidate's right answer.
                    for size, blocks in list(spare.items()):
                        for address, _ in blocks:
                            self._gpu.clear(address, size, self._call.stream)
                    try:
                        runs[choice] = self._qualify(choice)
                    except _Refused as refusal:
                        self.disqualified[choice] = str(refusal)
                self.unreached = len(choices) - len(runs) - len(self.disqualified)
                return self._race(runs) if runs else []
        finally:
            with suppress(DriverError):
                self._timer.restore()
                self._gpu.synchronize()

    def _race(self, runs: dict[Choice, Callable[[], object]]) -> list[tuple[Choice, Standing]]:
        field = list(runs)

        def on_heat(standings: list[Standing]) -> None:
            left, best = f"{len(standings)} of {len(field)} left", standings[0]
            params = field[best.contestant].variant.candidate.params
            leader = describe({name: params[name] for name in self._call.rules.tune.names})
            self._listener.status(f"{left}, {best.time:.1f} us by {leader}")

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
        resolution = Resolution(self._resolver, self._call, choice)
        run: Callable[[], object]
        try:
            if self._operation:
                run = partial(self._operation, choice.variant.candidate.params)
            else:
                launch = resolution.launcher().launch
                run = partial(launch, choice.geometry, self._call.values, self._call.stream)
        except ArgumentError as error:
            raise _Refused(f"cannot take the call: {error}") from None
        self._timer.restore()
        # Once the reference has shown which arrays an operation writes, no others are looked for.
        if not self._operation or self._reference is None:
            self._arguments = self._timer.protect_arguments(
                self._call, choice, all_arrays=bool(self._operation)
            )
        regions = self._arguments + self._timer.protect_variables(resolution.load().module)
        for region in regions:
            if region not in self._before:
                self._before[region] = region.array.to_numpy()
        returned: list[object] = []
        self._time(choice, lambda: returned.append(run()))
        outputs = [_Output(r.name, r.array, self._before[r]) for r in regions]
        outputs += [_Output(name, array, None) for name, array in _arrays_in(returned[0], "result")]
        if self._reference is None:
            self._set_reference(outputs)
        else:
            self._compare(outputs, self._reference)
        return run

    def _set_reference(self, outputs: list[_Output]) -> None:
        found = {output.name: output.array.to_numpy() for output in outputs}
        for output in outputs:
            output.refuse_nans(found[output.name])
        idle = {
            output.name
            for output in outputs
            if output.before is not None and identical(found[output.name], output.before)
        }
        self._reference, self.blind = found, len(idle) == len(outputs)
        # Copying an operation's weights back before each run would take most of the budget.
        for region in [r for r in self._arguments if r.const and r.name in idle]:
            self._arguments.remove(region)
            self._timer.release(region)
            del self._before[region], found[region.name]

    def _compare(self, outputs: list[_Output], reference: dict[str, NDArray[Any]]) -> None:
        for output in outputs:
            found, expected = output.array.to_numpy(), reference.get(output.name)
            if expected is None:
                output.refuse_nans(found)
            elif how := mismatch(found, expected, output.array.dtype, self._tolerance):
                output.refuse_nans(found)
                self.dissenters += 1
                raise _Refused(f"wrong result: {output.name} {how}")

    def _time(self, choice: Choice, run: Callable[[], object]) -> float:
        hung = f"hung for {self._limits.patience:g} s"
        with self._watchdog.watching(lambda: self._listener.poisoned(choice, hung)):
            try:
                return self._timer.time(run)
            except (ArgumentError, KernelMissingError) as error:
                raise _Refused(f"cannot take the call: {error}") from None
            except (DriverError, RuntimeError) as error:
                # Inside an operation, another library may be the first to meet a fault.
                if (fault := self._fault()) is None:
                    if isinstance(error, DriverError):
                        raise _Refused(f"failed to launch: {error}") from None
                    raise
        self._listener.poisoned(choice, f"faulted: {fault}")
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
        return max(time.monotonic() - self._began, self._timer.microseconds / 1e6)


def _arrays_in(value: object, name: str) -> Iterator[tuple[str, Array]]:
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _arrays_in(item, f"{name}[{key!r}]")
    elif isinstance(array := adopt([value], None).args[0], Array) and array.device is not None:
        yield name, array
