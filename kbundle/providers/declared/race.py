"""Tunes one bucket of a declared kernel, among the candidates that give the right answer."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from numpy.typing import NDArray

from kbundle.model.encoding import digest
from kbundle.model.errors import ArgumentError
from kbundle.model.recipe import Tolerance
from kbundle.model.records import encoded
from kbundle.model.winners import TuningKey
from kbundle.runtime.arguments.arrays import Array
from kbundle.runtime.arguments.calls import Call
from kbundle.runtime.arguments.foreign import adopt
from kbundle.runtime.devices.driver import Gpu
from kbundle.runtime.dispatch.choice import Choice, consider
from kbundle.runtime.launch.resolver import Operation, Resolution, Resolver
from kbundle.tuning.outputs import fresh_nans, identical, mismatch
from kbundle.tuning.race import Standing
from kbundle.tuning.records import Result
from kbundle.tuning.timed_race import Measure, RaceCandidate, Refused, TimedRace
from kbundle.tuning.timer import Region
from kbundle.tuning.tuner import Tuner


@dataclass(frozen=True, eq=False)
class _Candidate(RaceCandidate):
    choice: Choice

    @classmethod
    def of(cls, choice: Choice) -> "_Candidate":
        rules, params = choice.family.rules, choice.variant.candidate.params
        geometry = *rules.grid, *rules.block, rules.shared, *rules.cluster
        shape = (*(rule.text for rule in geometry if rule), *["cooperative"] * rules.cooperative)
        return cls(choice.variant, {name: params[name] for name in rules.tune.names}, shape, choice)


@dataclass(frozen=True)
class _Output:
    name: str
    array: Array
    before: NDArray[Any] | None
    """The contents before the run, or None for an array that an operation made and returned."""

    def refuse_nans(self, found: NDArray[Any]) -> None:
        if count := fresh_nans(found, self.before):
            raise Refused(f"wrote {count} NaN{'s' * (count > 1)} to {self.name}")


class CandidateRace(TimedRace[_Candidate]):
    def __init__(
        self,
        resolver: Resolver,
        call: Call,
        operation: Operation | None,
        terms: Mapping[str, Any],
        tuner: Tuner,
    ) -> None:
        assert isinstance(call.device, Gpu)
        super().__init__(call.device, call.stream, tuner.settings.limits, tuner)
        self._resolver, self._call, self._operation = resolver, call, operation
        self._preferences = preferences = resolver.preferences(call)
        rules, tolerance = preferences.rules, terms["tolerances"].get(call.rules.name)
        self.key = TuningKey(rules.name, preferences.params, rules.bucket_names, preferences.bucket)
        self.space = digest(encoded([rules.tune, rules.where, rules.sample]))[:16]
        self.compiler, self._tolerance = terms["compiler"], tolerance and Tolerance(**tolerance)
        self.was_entered = False
        self._arguments: list[Region] = []
        self._before: dict[Region, NDArray[Any]] = {}
        self._reference: dict[str, NDArray[Any]] | None = None
        self._mismatches = 0
        """The number of candidates whose output differed from the reference's."""
        self._changed_nothing = False
        """Whether the reference changed no array, so that a candidate that does nothing passes."""

    def contenders(self) -> list[_Candidate]:
        catalog, preferences, name = self._resolver.catalog, self._preferences, self.key.kernel
        for target in preferences.targets:
            ordinals = list(preferences.allowed(catalog.ordinals(name, target, preferences.span)))
            catalog.prefetch(name, target, ordinals)
            considered = (consider(catalog, preferences, target, ordinal) for ordinal in ordinals)
            if choices := [item for item in considered if isinstance(item, Choice)]:
                # A call that is simply wrong must fail as such, and not as a race that nobody won.
                self._resolver.resolve(self._call, checked=self._operation is None)
                contenders = [_Candidate.of(one) for one in choices if not one.geometry.empty]
                self.was_entered = bool(contenders)
                return contenders
        return []

    def winner_is_current(self, result: Result) -> bool:
        if (ordinal := self._preferences.rules.ordinal(result.candidate.params)) is None:
            return False
        variant_for = partial(self._resolver.catalog.variant, result.kernel)
        built = (variant_for(target, ordinal) for target in self._preferences.targets)
        variant = next(filter(None, built), None)
        return variant is not None and result.was_won_by(variant.function)

    def run(self, contenders: list[_Candidate]) -> list[tuple[_Candidate, Standing]]:
        with self.gpu.memory.recycling() as self._spare:
            return super().run(contenders)

    def warn_of_risks(self, finishers: int) -> None:
        super().warn_of_risks(finishers)
        if self._changed_nothing:
            self._listener.warn(
                "outputs-unchanged",
                "the call changed none of its arrays, so a wrong candidate could have passed. Give "
                "it real inputs, and outputs that do not hold the answer already.",
            )
        if self._mismatches > finishers:
            self._listener.warn(
                "reference-differs",
                "most candidates differ from the first, which is the reference. Check that one, or "
                "raise the kernel's `tolerance`, then run `kbundle tune --retune`.",
            )

    def _qualify(self, contender: _Candidate) -> Measure:
        # A reused workspace would still hold the previous candidate's right answer.
        for size, blocks in list(self._spare.items()):
            for address, _ in blocks:
                self.gpu.clear(address, size, self._call.stream)
        resolution = Resolution(self._resolver, self._call, choice := contender.choice)
        run: Callable[[], object]
        try:
            if self._operation:
                run = partial(self._operation, choice.variant.candidate.params)
            else:
                launch = resolution.launcher().launch
                run = partial(launch, choice.geometry, self._call.values, self._call.stream)
        except ArgumentError as error:
            raise Refused(f"cannot take the call: {error}") from None
        self._timer.restore()
        # Once the reference has shown which arrays an operation writes, only those are backed up.
        if not self._operation or self._reference is None:
            self._arguments = self._timer.protect_arguments(
                self._call, choice, all_arrays=bool(self._operation)
            )
        regions = self._arguments + self._timer.protect_variables(resolution.load().module)
        for region in regions:
            if region not in self._before:
                self._before[region] = region.array.to_numpy()
        returned: list[object] = []
        self._time(contender, lambda: returned.append(run()))
        outputs = [_Output(r.name, r.array, self._before[r]) for r in regions]
        outputs += [_Output(name, array, None) for name, array in _arrays_in(returned[0], "result")]
        if self._reference is None:
            self._set_reference(outputs)
        else:
            self._compare(outputs, self._reference)
        return partial(self._time, contender, run)

    def _set_reference(self, outputs: list[_Output]) -> None:
        found = {output.name: output.array.to_numpy() for output in outputs}
        for output in outputs:
            output.refuse_nans(found[output.name])
        unchanged = {
            output.name
            for output in outputs
            if output.before is not None and identical(found[output.name], output.before)
        }
        self._reference, self._changed_nothing = found, len(unchanged) == len(outputs)
        # Copying an operation's weights back before each run would take most of the budget.
        for region in [r for r in self._arguments if r.const and r.name in unchanged]:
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
                self._mismatches += 1
                raise Refused(f"wrong result: {output.name} {how}")


def _arrays_in(value: object, name: str) -> Iterator[tuple[str, Array]]:
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _arrays_in(item, f"{name}[{key!r}]")
    elif isinstance(array := adopt([value], None).args[0], Array) and array.device is not None:
        yield name, array
