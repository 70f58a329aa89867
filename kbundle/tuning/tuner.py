"""Decides which calls of declared kernels get a race."""

import weakref
from dataclasses import replace

from kbundle.model.candidates import Bucket
from kbundle.model.captured import TuningKey
from kbundle.model.catalog import Family
from kbundle.model.devices import Profile
from kbundle.model.encoding import digest
from kbundle.model.rules import Rules
from kbundle.runtime.arguments.calls import Call
from kbundle.runtime.devices import driver
from kbundle.runtime.dispatch.choice import Choice, consider
from kbundle.runtime.dispatch.preferences import Preferences
from kbundle.runtime.launch import uses
from kbundle.runtime.launch.resolver import Observer, Operation, Resolver
from kbundle.system.locks import Lock
from kbundle.tuning.bucket import BucketTuning, Declared
from kbundle.tuning.ledger import Ledger, Report, Settings
from kbundle.tuning.records import Result, Tuning, tune_by_of


class Tuner(Observer):
    def __init__(self, settings: Settings, report: Report) -> None:
        self._ledger = Ledger(settings, report, self._forget)
        self._families: dict[str, Family] = {}
        self._settled: set[object] = set()
        self._resolvers: weakref.WeakSet[Resolver] = weakref.WeakSet()
        self._lock = Lock()

    def family(self, kernel: str, stored: Family | None) -> Family | None:
        """`stored`, with the winners found so far."""
        families = self._families
        if stored and kernel not in families:
            own = [result for result in self._ledger.results.values() if result.kernel == kernel]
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
        key = TuningKey(rules.name, preferences.params, tune_by_of(rules), preferences.bucket)
        situation = _situation(rules, gpu.profile, preferences.combination, preferences.bucket)
        ledger, settings = self._ledger, self._ledger.settings
        with self._lock:
            self._resolvers.add(resolver)
            if situation in self._settled:
                return
            if _is_current(ledger.open(key, gpu.profile), resolver, preferences):
                self._settled.add(situation)
            elif gpu.capturing(call.stream):
                ledger.put_off()
            elif entrants := [*map(Declared.of, _entrants(resolver, preferences))]:
                # A call that is simply wrong must fail as such, and not as a race that nobody won.
                resolver.resolve(call, checked=operation is None)
                tolerance = settings.tolerances.get(rules.name)
                race = BucketTuning(resolver, call, operation, tolerance, settings.limits, ledger)
                with uses.muted():
                    ledger.decide(
                        key, race, entrants, space=_space(rules), compiler=settings.compiler
                    )
                self._settled.add(situation)

    def _forget(self, kernels: set[str]) -> None:
        self._families = {}
        for resolver in self._resolvers:
            resolver.memos.clear(kernels)


def _is_current(result: Result | None, resolver: Resolver, preferences: Preferences) -> bool:
    rules = preferences.rules
    if result is None or result.space not in (None, _space(rules)):
        return False
    if (ordinal := rules.ordinal(result.candidate.params)) is None:
        return False
    built = (resolver.catalog.variant(rules.name, t, ordinal) for t in preferences.targets)
    variant = next(filter(None, built), None)
    return variant is not None and result.was_won_by(variant.function)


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


def _space(rules: Rules) -> str:
    return digest([rules.tune.to_json(), [item.text for item in rules.where], rules.sample])[:16]
