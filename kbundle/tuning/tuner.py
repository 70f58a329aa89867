"""Decides which calls get a race, and records each winner as soon as it is known."""

import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from kbundle.model.candidates import Value
from kbundle.model.catalog import Family
from kbundle.model.code import Variant
from kbundle.model.encoding import digest
from kbundle.model.recipe import Recipe, Tolerance
from kbundle.model.rules import Rules
from kbundle.model.winners import Winner
from kbundle.runtime import driver, recorder
from kbundle.runtime.calls import Call
from kbundle.runtime.dispatch import Choice, Preferences, consider
from kbundle.runtime.memo import forget_everything
from kbundle.runtime.resolver import Operation, Resolver
from kbundle.system.locks import Lock
from kbundle.tuning.contest import Contest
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
        fix = " The next run of this program leaves it out." * (event["event"] == "poisoned")
        warnings.warn(f"kbundle: {event['subject']}: {event['text']}{fix}", stacklevel=1)


class Tuner:
    def __init__(self, settings: Settings, report: Report) -> None:
        self._settings, self._report = settings, report
        self._path = Path(settings.tuning_file)
        self._results = {result.key: result for result in read_results(self._path)}
        self._winners: dict[str, tuple[Winner, ...]] = {}
        self._settled: set[str] = set()
        self._lock = Lock()
        self._subject = ""
        self._quarantine: Quarantine

    def family(self, family: Family) -> Family:
        name = family.rules.name
        if (winners := self._winners.get(name)) is None:
            own = [result for result in list(self._results.values()) if result.kernel == name]
            winners = tuple(Tuning.of(own, {name: family.rules}).winners.get(name, ()))
            self._winners[name] = winners
        return replace(family, winners=winners)

    def settle(self, resolver: Resolver, call: Call, operation: Operation | None) -> None:
        gpu, rules = call.device, call.rules
        if not isinstance(gpu, driver.Gpu) or not rules.tune.names or recorder.is_muted():
            return
        wish = resolver.preferences(call)
        if wish.pinned or wish.combination is None or not wish.targets:
            return
        key = result_key(rules.name, gpu.profile, wish.params, tune_by_of(rules), wish.bucket)
        with self._lock:
            if key in self._settled:
                return
            bucket = dict(zip(tune_by_of(rules), wish.bucket, strict=True))
            self._subject = describe_bucket(rules.name, wish.params, bucket)
            if self._is_current(key, resolver, wish):
                self._settled.add(key)
            elif gpu.capturing(call.stream):
                self._tell("note", "not raced during a graph capture. Call it once beforehand.")
            elif choices := _entrants(resolver, wish):
                # A call that is simply wrong must fail as such, and not as a race that nobody won.
                resolver.resolve(call, checked=operation is None)
                with recorder.muted():
                    self._decide(resolver, call, operation, wish, choices)
                self._settled.add(key)
                forget_everything()

    def status(self, text: str) -> None:
        self._tell("status", text)

    def poisoned(self, choice: Choice, reason: str) -> None:
        self._quarantine.admit(choice, reason)
        self._tell("poisoned", f"{choice.variant.candidate} {reason.rstrip('.')}.")

    def _is_current(self, key: str, resolver: Resolver, wish: Preferences) -> bool:
        # Another process of the workload may have raced it since this one started.
        if key not in self._results:
            self._learn(read_results(self._path))
        if (result := self._results.get(key)) is None or key in self._settings.redo:
            return False
        rules = wish.rules
        ordinal = rules.ordinal(result.candidate.params)
        if ordinal is None or result.space not in (None, _space(rules)):
            return False
        built = (resolver.catalog.variant(rules.name, target, ordinal) for target in wish.targets)
        variant = next(filter(None, built), None)
        return variant is not None and result.code in (None, variant.function.code)

    def _decide(
        self,
        resolver: Resolver,
        call: Call,
        operation: Operation | None,
        wish: Preferences,
        choices: list[Choice],
    ) -> None:
        rules, settings = wish.rules, self._settings
        self._quarantine = Quarantine(Path(settings.work_folder), rules)
        self._tell("begun", f"{len(choices)} candidate{'s' * (len(choices) > 1)}")
        barred = {
            choice: reason for choice in choices if (reason := self._quarantine.reason(choice))
        }
        tolerance = settings.tolerances.get(rules.name)
        contest = Contest(resolver, call, operation, tolerance, settings.limits, self)
        ranking = contest.hold([choice for choice in choices if choice not in barred])
        barred |= contest.disqualified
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
            params=wish.params,
            tune_by=tune_by_of(rules),
            bucket=wish.bucket,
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
            unreached=contest.unreached,
        )
        update_results(self._path, Path(settings.work_folder), lambda old: [*old, result])
        self._learn([result])
        self._tell("won", "", result=result.to_json())
        for doubt in _doubts(contest, len(ranking)):
            self._tell("note", doubt)

    def _learn(self, results: list[Result]) -> None:
        self._results |= {result.key: result for result in results}
        self._winners = {}

    def _tell(self, event: str, text: str, **more: Any) -> None:
        self._report({"event": event, "subject": self._subject, "text": text, **more})


def _entrants(resolver: Resolver, wish: Preferences) -> list[Choice]:
    """The candidates that are valid for the call and that the device can launch, in order."""
    catalog, name = resolver.catalog, wish.rules.name
    for target in wish.targets:
        ordinals = list(wish.allowed(catalog.ordinals(name, target, wish.span)))
        catalog.prefetch(name, target, ordinals)
        considered = (consider(catalog, wish, target, ordinal) for ordinal in ordinals)
        if choices := [item for item in considered if isinstance(item, Choice)]:
            return [choice for choice in choices if not choice.geometry.empty]
    return []


def _doubts(contest: Contest, finishers: int) -> Iterator[str]:
    if contest.unreached:
        yield (
            f"the budget ran out with {contest.unreached} of its candidates untried. "
            "Run `kbundle tune --retune` with a higher --budget."
        )
    if contest.blind:
        yield (
            "the call changed none of its arrays, so a wrong candidate could have passed. Give it "
            "real inputs, and outputs that do not hold the answer already."
        )
    if contest.dissenters > finishers:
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
