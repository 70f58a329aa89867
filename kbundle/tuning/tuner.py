"""Decides which calls get a race, and records each winner as soon as it is known."""

import json
import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from kbundle.model.candidates import Bucket, Value
from kbundle.model.catalog import Family
from kbundle.model.code import Variant
from kbundle.model.devices import Profile
from kbundle.model.encoding import digest
from kbundle.model.recipe import Recipe, Tolerance
from kbundle.model.rules import Rules
from kbundle.runtime.arguments.calls import Call
from kbundle.runtime.devices import driver
from kbundle.runtime.dispatch.choice import Choice, consider
from kbundle.runtime.dispatch.preferences import Preferences
from kbundle.runtime.launch import uses
from kbundle.runtime.launch.resolver import Observer, Operation, Resolver
from kbundle.system.locks import Lock
from kbundle.tuning.bucket import BucketTuning
from kbundle.tuning.limits import Limits
from kbundle.tuning.quarantine import Quarantine
from kbundle.tuning.race import Standing
from kbundle.tuning.records import (
    Disqualified,
    Result,
    Timing,
    Tuning,
    describe_bucket,
    read_results,
    result_key,
    tune_by_of,
    update_results,
)

EVENTS = "events.jsonl"
Report = Callable[[dict[str, Any]], None]
"""Takes an event: `begun`, `status`, `won`, `note` or `poisoned`."""


@dataclass(frozen=True)
class Settings:
    tuning_file: str
    work_folder: str
    compiler: str
    tolerances: Mapping[str, Tolerance]
    limits: Limits = field(default_factory=Limits)
    redo: tuple[str, ...] = ()
    """The keys of results to race again, however current they are."""

    @classmethod
    def of(cls, recipe: Recipe, toolchain: Mapping[str, str]) -> "Settings":
        tools = (f"{tool} {version}" for tool, version in sorted(toolchain.items()))
        tolerances = {name: k.tolerance for name, k in recipe.kernels.items() if k.tolerance}
        return cls(str(recipe.tuning_path), str(recipe.work_folder), ", ".join(tools), tolerances)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Any) -> "Settings":
        tolerances = {name: Tolerance(**fields) for name, fields in data["tolerances"].items()}
        return cls(**{**data, "tolerances": tolerances, "limits": Limits(**data["limits"])})


def report_to_file(folder: Path) -> Report:
    def report(event: dict[str, Any]) -> None:
        with (folder / EVENTS).open("ab", buffering=0) as file:
            file.write(json.dumps(event).encode() + b"\n")
        if event["event"] == "poisoned":
            # The command restarts the workload. Until it noticed, this one would only print errors.
            os._exit(1)

    return report


def report_as_warnings(event: dict[str, Any]) -> None:
    if event["event"] in ("poisoned", "note"):
        poisoned = event["event"] == "poisoned"
        fix = " The next run of this program leaves it out." if poisoned else ""
        warnings.warn(f"kbundle: {event['subject']}: {event['text']}{fix}", stacklevel=1)


class Tuner(Observer):
    def __init__(self, settings: Settings, report: Report) -> None:
        self._settings, self._report = settings, report
        self._path = Path(settings.tuning_file)
        self._results = {result.key: result for result in read_results(self._path)}
        self._families: dict[str, Family] = {}
        self._settled: set[object] = set()
        self._resolvers: weakref.WeakSet[Resolver] = weakref.WeakSet()
        self._lock = Lock()
        self._subject = ""
        self._quarantine: Quarantine

    def family(self, kernel: str, stored: Family | None) -> Family | None:
        """`stored`, with the winners found so far."""
        families = self._families
        if stored and kernel not in families:
            own = [result for result in list(self._results.values()) if result.kernel == kernel]
            winners = Tuning.of(own, {kernel: stored.rules}).winners.get(kernel, ())
            families[kernel] = replace(stored, winners=tuple(winners))
        return families.get(kernel)

    def wants_call(self, choice: Choice) -> bool:
        rules, device = choice.family.rules, choice.request.device
        if not rules.tune.names or choice.specialized:
            return False
        combination = rules.combination(choice.variant.ordinal)
        return _situation(rules, device, combination, choice.bucket) not in self._settled

    def before(self, resolver: Resolver, call: Call, operation: Operation | None) -> None:
        """Race the candidates for this call, if its bucket has no winner yet."""
        gpu, rules = call.device, call.rules
        if not isinstance(gpu, driver.Gpu) or not rules.tune.names or uses.is_muted():
            return
        preferences = resolver.preferences(call)
        if preferences.pinned or preferences.combination is None or not preferences.targets:
            return
        key = result_key(
            rules.name, gpu.profile, preferences.params, tune_by_of(rules), preferences.bucket
        )
        with self._lock:
            self._resolvers.add(resolver)
            if (
                situation := _situation(
                    rules, gpu.profile, preferences.combination, preferences.bucket
                )
            ) in self._settled:
                return
            bucket = dict(zip(tune_by_of(rules), preferences.bucket, strict=True))
            self._subject = describe_bucket(rules.name, preferences.params, bucket)
            if self._is_current(key, resolver, preferences):
                self._settled.add(situation)
            elif gpu.capturing(call.stream):
                self._tell("note", "not raced during a graph capture. Call it once beforehand.")
            elif choices := _entrants(resolver, preferences):
                # A call that is simply wrong must fail as such, and not as a race that nobody won.
                resolver.resolve(call, checked=operation is None)
                with uses.muted():
                    self._decide(resolver, call, operation, preferences, choices)
                self._settled.add(situation)

    def status(self, text: str) -> None:
        self._tell("status", text)

    def poisoned(self, choice: Choice, reason: str) -> None:
        self._quarantine.admit(choice, reason)
        self._tell("poisoned", f"{choice.variant.candidate} {reason.rstrip('.')}.")

    def _is_current(self, key: str, resolver: Resolver, preferences: Preferences) -> bool:
        # Another process of the workload may have raced it since this one started.
        if key not in self._results:
            self._learn(read_results(self._path))
        if (result := self._results.get(key)) is None or key in self._settings.redo:
            return False
        rules = preferences.rules
        ordinal = rules.ordinal(result.candidate.params)
        if ordinal is None or result.space not in (None, _space(rules)):
            return False
        built = (
            resolver.catalog.variant(rules.name, target, ordinal) for target in preferences.targets
        )
        variant = next(filter(None, built), None)
        return variant is not None and result.code in (None, variant.function.code)

    def _decide(
        self,
        resolver: Resolver,
        call: Call,
        operation: Operation | None,
        preferences: Preferences,
        choices: list[Choice],
    ) -> None:
        rules, settings = preferences.rules, self._settings
        self._quarantine = Quarantine(Path(settings.work_folder), rules)
        self._tell("begun", f"{len(choices)} candidate{'s' * (len(choices) > 1)}")
        barred = {
            choice: reason for choice in choices if (reason := self._quarantine.reason(choice))
        }
        tolerance = settings.tolerances.get(rules.name)
        tuning = BucketTuning(resolver, call, operation, tolerance, settings.limits, self)
        ranking = tuning.run([choice for choice in choices if choice not in barred])
        barred |= tuning.disqualified
        if not ranking:
            first = barred[choices[0]].rstrip(".")
            self._tell("note", f"stays untuned, since every candidate is out. The first {first}.")
            return
        timings = {choice: _timing(rules, choice.variant, place) for choice, place in ranking}
        (best, _), *others = ranking
        result = Result(
            kernel=rules.name,
            device=call.device.profile,
            target=best.variant.target,
            params=preferences.params,
            tune_by=tune_by_of(rules),
            bucket=preferences.bucket,
            winner=timings[best],
            runner_up=timings[others[0][0]] if others else None,
            default=timings.get(choices[0]),
            driver="CUDA {}.{}".format(*driver.version()),
            compiler=settings.compiler,
            code=best.variant.function.code,
            space=_space(rules),
            disqualified=tuple(
                Disqualified(_tuned(rules, c.variant), barred[c]) for c in choices if c in barred
            ),
            unreached=tuning.unreached,
        )
        update_results(self._path, Path(settings.work_folder), lambda old: [*old, result])
        self._learn([result])
        self._tell("won", "", result=result.to_json())
        for doubt in _doubts(tuning, len(ranking)):
            self._tell("note", doubt)

    def _learn(self, results: list[Result]) -> None:
        fresh = [result for result in results if self._results.get(result.key) != result]
        self._results |= {result.key: result for result in fresh}
        self._families = {}
        for resolver in self._resolvers:
            resolver.memos.clear({result.kernel for result in fresh})

    def _tell(self, event: str, text: str, **more: Any) -> None:
        self._report({"event": event, "subject": self._subject, "text": text, **more})


def _situation(rules: Rules, device: Profile, combination: int, bucket: Bucket) -> object:
    """What one race decides for. Cheaper to make than a result's key."""
    return rules.name, device.name, combination, bucket


def _entrants(resolver: Resolver, preferences: Preferences) -> list[Choice]:
    """The candidates that are valid for the call and that the device can launch, in order."""
    catalog, name = resolver.catalog, preferences.rules.name
    for target in preferences.targets:
        ordinals = list(preferences.allowed(catalog.ordinals(name, target, preferences.span)))
        catalog.prefetch(name, target, ordinals)
        considered = (consider(catalog, preferences, target, ordinal) for ordinal in ordinals)
        if choices := [item for item in considered if isinstance(item, Choice)]:
            return [choice for choice in choices if not choice.geometry.empty]
    return []


def _doubts(tuning: BucketTuning, finishers: int) -> Iterator[str]:
    if tuning.unreached:
        yield (
            f"the budget ran out with {tuning.unreached} of its candidates untried. "
            "Run `kbundle tune --retune` with a higher --budget."
        )
    if tuning.blind:
        yield (
            "the call changed none of its arrays, so a wrong candidate could have passed. Give it "
            "real inputs, and outputs that do not hold the answer already."
        )
    if tuning.dissenters > finishers:
        yield (
            "most candidates differ from the first, which is the reference. Check that one, or "
            "raise the kernel's `tolerance`, then run `kbundle tune --retune`."
        )


def _space(rules: Rules) -> str:
    return digest([rules.tune.to_json(), [item.text for item in rules.where], rules.sample])[:16]


def _tuned(rules: Rules, variant: Variant) -> dict[str, Value]:
    return {name: variant.candidate.params[name] for name in rules.tune.names}


def _timing(rules: Rules, variant: Variant, standing: Standing) -> Timing:
    return Timing(_tuned(rules, variant), round(standing.time, 3), round(standing.spread, 3))
