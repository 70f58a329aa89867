"""Which candidate a call gets. Pure: the same request always gives the same answer.

The order of preference does not depend on what a catalog holds, and the first usable candidate
wins. So whatever a call got from the whole build, it also gets from any subset that kept it.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from kbundle.model.candidates import Bucket, Value, describe, encode, spell
from kbundle.model.catalog import Catalog, Family
from kbundle.model.code import Function, Variant
from kbundle.model.devices import Profile
from kbundle.model.errors import ArgumentError, KernelMissingError, NoTargetError, listing
from kbundle.model.requests import Request
from kbundle.model.targets import Target, capability, fitting
from kbundle.model.winners import applicable, nearest_first
from kbundle.recording.traces import token
from kbundle.runtime.geometry import Geometry

_SHIP = "Launch it in a workload or add it to `keep`, then run `kbundle ship`."


@dataclass(frozen=True, eq=False)
class Choice:
    catalog: Catalog
    request: Request
    variant: Variant
    bucket: Bucket
    geometry: Geometry
    specialized: bool


class Preferences:
    """The candidates that one request would like, best first."""

    def __init__(self, family: Family, request: Request) -> None:
        self.family, self.rules, self.request = family, family.rules, request
        device = request.device
        self.targets = fitting(self.rules.targets, device.sm)
        self._given = {**request.facts, "sm": device.sm, "sm_count": device.sm_count}
        self.params = {name: self._param(name) for name in self.rules.params.names}
        self.combination = self.rules.params.ordinal(self.params)
        self.pinned = {name: v for name, v in request.pinned.items() if name not in self.params}
        values = {**self._given, **self.params}
        self._latest = -1, values
        self.bucket: Bucket = ()
        if self.combination is not None:
            self.bucket = tuple(_bucket_value(key(values)) for key in self.rules.tune_by)

    @property
    def span(self) -> range:
        return range(0) if self.combination is None else self.rules.span(self.combination)

    def values(self, ordinal: int) -> dict[str, Any]:
        if ordinal != self._latest[0]:
            self._latest = ordinal, {**self._given, **self.rules.space.values(ordinal)}
        return self._latest[1]

    def ordered(self, target: Target, available: Iterable[int]) -> Iterator[int]:
        """The winners, nearest bucket first, and then `available`, less what is ruled out."""
        if len(self.pinned) == len(self.rules.tune.names):
            only = self.rules.space.ordinal({**self.params, **self.pinned})
            return self.allowed([] if only is None else [only])
        if not self.family.winners:
            return self.allowed(available)
        table = applicable(self.family.winners, self.span, self.request.device, target)
        winners = dict.fromkeys(nearest_first(table, self.bucket))
        rest = (ordinal for ordinal in available if ordinal not in winners)
        return self.allowed(itertools.chain(winners, rest))

    def allowed(self, ordinals: Iterable[int]) -> Iterator[int]:
        return (ordinal for ordinal in ordinals if self.objection(ordinal) is None)

    def objection(self, ordinal: int) -> str | None:
        values = self.values(ordinal)
        for name, value in self.pinned.items():
            if name not in values or encode(values[name]) != encode(value):
                return f"{name} is not {spell(value)}"
        for condition in self.rules.where:
            if not condition(values):
                return f"`{condition.text}` is false"
        return None

    def _param(self, name: str) -> Value:
        choices = self.rules.params.choices[name]
        if name in self.request.pinned:
            return self.request.pinned[name]
        if name in self.rules.infer:
            inferred = self.rules.infer[name](self._given)
            # The same spelling first: `int` and `int32_t` may both be listed, as may 1 and true.
            matches = [choice for choice in choices if inferred == choice]
            exact = [c for c in matches if len(matches) == 1 or spell(c) == spell(inferred)]
            return (exact or matches or [_bucket_value(inferred)])[0]
        if len(choices) > 1:
            raise ArgumentError(
                f"{self.rules.name}: the call does not say which {name} it needs "
                f"({listing(map(spell, choices))}). Use .specialize({name}=...), "
                "or add an `infer` rule to the recipe."
            )
        return choices[0]


def choose(
    catalog: Catalog, wish: Preferences, vet: Callable[[Function], object] | None = None
) -> Choice:
    """The first usable candidate. `vet` raises if the call's arguments do not fit a function."""
    refusals = []
    for target in wish.targets:
        for ordinal in wish.ordered(target, catalog.ordinals(wish.rules.name, target, wish.span)):
            if isinstance(outcome := consider(catalog, wish, target, ordinal, vet), Choice):
                return outcome
            if outcome:
                refusals.append(f"{describe(wish.rules.space.values(ordinal))}: {outcome}")
    raise _missing(catalog, wish, refusals)


def consider(
    catalog: Catalog,
    wish: Preferences,
    target: Target,
    ordinal: int,
    vet: Callable[[Function], object] | None = None,
) -> Choice | str | None:
    """One candidate as a choice, or else why it cannot run, or None if it is merely absent."""
    if (variant := catalog.variant(wish.rules.name, target, ordinal)) is None:
        return catalog.refusal(wish.rules.name, target, ordinal)
    if vet:
        vet(variant.function)
    geometry = Geometry.of(wish.rules, wish.request, wish.values(ordinal), variant.function)
    refusal = geometry.refusal(variant.function, wish.request.device)
    return refusal or Choice(
        catalog, wish.request, variant, wish.bucket, geometry, bool(wish.pinned)
    )


def passed_over(family: Family, choice: Choice) -> dict[str, str] | None:
    """The declared candidates that `family` prefers to the chosen one: a token, and words for it.

    None if `family` would not take the chosen one at all.
    """
    wish, rules = Preferences(family, choice.request), family.rules
    earlier: dict[str, str] = {}
    if wish.combination is None:
        return None
    chosen = choice.variant.target, rules.ordinal(choice.variant.candidate.params)
    for target in wish.targets:
        for ordinal in wish.ordered(target, rules.declared(wish.combination, target)):
            if (target, ordinal) == chosen:
                return earlier
            candidate = rules.candidate(ordinal)
            earlier[token(candidate, target)] = f"{candidate} for {target}"
    return None


def no_target(subject: str, targets: Iterable[Target], device: Profile) -> NoTargetError:
    reasons = "; ".join(target.requirement() for target in sorted(targets))
    return NoTargetError(
        f"{subject} for {device.name} (capability {capability(device.sm)}): {reasons}.\n"
        f"Add sm_{device.sm} to `targets`, then run `kbundle ship`."
    )


def _bucket_value(value: object) -> Value:
    return value if isinstance(value, int | float) else str(value)


def _missing(catalog: Catalog, wish: Preferences, refusals: list[str]) -> KernelMissingError:
    rules, device = wish.rules, wish.request.device
    if not rules.targets and catalog.family(rules.name):
        return KernelMissingError(
            f"{catalog.label} has {rules.name} for no target. Run `kbundle build` without --target."
        )
    if not rules.targets:
        return KernelMissingError(f"{catalog.label} has no kernel named {rules.name!r}. {_SHIP}")
    if not wish.targets:
        return no_target(f"{catalog.label} has no {rules.name}", rules.targets, device)
    target, asked = wish.targets[0], describe({**wish.params, **wish.pinned})
    subject = f"{catalog.label} has no {rules.name}{f' with {asked}' * bool(asked)} for {target}"
    present = list(itertools.islice(catalog.ordinals(rules.name, target, wish.span), 1000))
    declared = wish.combination is not None and all(
        encode(value) in map(encode, rules.tune.choices.get(name, ()))
        for name, value in wish.pinned.items()
    )
    fix = _SHIP if declared else f"Add that value to kernels.{rules.name}. {_SHIP}"
    if not present:
        everything = catalog.ordinals(rules.name, target, range(rules.space.size))
        combinations = dict.fromkeys(map(rules.combination, itertools.islice(everything, 100_000)))
        has = listing(_grouped(rules.params.values(number)) for number in combinations)
        return KernelMissingError(f"{subject} (it has {has or 'none'}).\n{fix}")
    for ordinal in present:
        if objection := wish.objection(ordinal):
            refusals.append(f"{describe(rules.space.values(ordinal))}: {objection}")
    facts = ", ".join(f"{name}={value}" for name, value in wish.request.facts.items())
    lines = [f"\n  {refusal.removeprefix(': ')}" for refusal in refusals[:6]]
    lines += [f"\n  and {len(refusals) - 6} more"] * (len(refusals) > 6)
    if declared and (wish.family.recorded is None or not _any_allowed(wish, target)):
        fix = f"Change the call, or give kernels.{rules.name} a candidate that fits it."
    return KernelMissingError(
        f"{subject} that can run this call on {device.name}{f' ({facts})' * bool(facts)}:"
        f"{''.join(lines)}\n{fix}"
    )


def _any_allowed(wish: Preferences, target: Target) -> bool:
    """Whether shipping more could help. In a large space it is taken that it could."""
    if wish.combination is None or wish.rules.tune.size > 1000:
        return True
    return any(True for _ in wish.allowed(wish.rules.declared(wish.combination, target)))


def _grouped(params: dict[str, Value]) -> str:
    return describe(params) if len(params) < 2 else f"({describe(params)})"
