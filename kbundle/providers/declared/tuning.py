"""Decides which calls of declared kernels get a race."""

import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kbundle.model.candidates import Bucket
from kbundle.model.catalog import Family
from kbundle.model.devices import Profile
from kbundle.model.rules import Rules
from kbundle.providers.declared.race import CandidateRace
from kbundle.providers.declared.results import tuning_of
from kbundle.runtime.arguments.calls import Call
from kbundle.runtime.devices import driver
from kbundle.runtime.dispatch.choice import Choice
from kbundle.runtime.launch import uses
from kbundle.runtime.launch.resolver import Observer, Operation, Resolver
from kbundle.system.locks import Lock
from kbundle.tuning.tuner import Tuner


class Racing(Observer):
    def __init__(self, tuner: Tuner, terms: Mapping[str, Any]) -> None:
        """`terms` is the result of `race_terms`."""
        self._tuner, self._terms = tuner, terms
        self._families: dict[str, Family] = {}
        self._settled: set[object] = set()
        self._resolvers: weakref.WeakSet[Resolver] = weakref.WeakSet()
        self._lock = Lock()
        tuner.listeners.append(self._forget)

    def family(self, kernel: str, stored: Family | None) -> Family | None:
        """Return `stored` with the winners that have been found so far."""
        families = self._families
        if stored and kernel not in families:
            own = [result for result in self._tuner.results.values() if result.kernel == kernel]
            winners = tuning_of(own, {kernel: stored.rules}).winners.get(kernel, ())
            families[kernel] = replace(stored, winners=tuple(winners))
        return families.get(kernel)

    def wants_call(self, choice: Choice) -> bool:
        rules, device = choice.family.rules, choice.request.device
        if not rules.tune.names or choice.specialized:
            return False
        combination = rules.combination(choice.variant.ordinal)
        return _race_id(rules, device, combination, choice.bucket) not in self._settled

    def before(self, resolver: Resolver, call: Call, operation: Operation | None) -> None:
        """Race the candidates for this call, if its bucket has no winner yet."""
        gpu, rules = call.device, call.rules
        if not isinstance(gpu, driver.Gpu) or not rules.tune.names or uses.is_muted():
            return
        preferences = resolver.preferences(call)
        if preferences.pinned or preferences.combination is None or not preferences.targets:
            return
        race_id = _race_id(rules, gpu.profile, preferences.combination, preferences.bucket)
        with self._lock:
            self._resolvers.add(resolver)
            if race_id not in self._settled:
                race = CandidateRace(resolver, call, operation, self._terms, self._tuner)
                if self._tuner.settle(race) or race.was_entered:
                    self._settled.add(race_id)

    def _forget(self, kernels: set[str]) -> None:
        self._families = {}
        for resolver in self._resolvers:
            resolver.memos.clear(kernels)


def _race_id(rules: Rules, device: Profile, combination: int, bucket: Bucket) -> object:
    """Return a key for the calls that one race decides. It is cheaper than a result's key."""
    return rules.name, device.name, combination, bucket
