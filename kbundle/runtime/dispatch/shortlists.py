"""A faster `choose` for calls that differ only in their sizes, which does their shared work once.

The order of candidates depends only on the params and the bucket, so the start of that order is
kept for each pair, as a *shortlist*. A call then evaluates only its bucket, the `where` conditions
down that list, and one grid. The candidate's constants are already folded into those expressions.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from kbundle.model.bounded import remember
from kbundle.model.candidates import Bucket
from kbundle.model.code import Function, Variant
from kbundle.model.expressions import Evaluator, Expression, Values
from kbundle.model.requests import Overrides, Request
from kbundle.model.targets import Target
from kbundle.runtime.devices.geometry import Geometry
from kbundle.runtime.dispatch.choice import Choice
from kbundle.runtime.dispatch.preferences import Preferences, as_value
from kbundle.runtime.dispatch.sizing import geometry_of

Facts = tuple[Any, ...]
"""The values of the facts that vary."""
_LONGEST = 256


class Shortlists:
    """Serves requests that differ from `first`'s only in the `varying` facts and the overrides."""

    def __init__(self, first: Choice, varying: Sequence[str]) -> None:
        request, rules = first.request, first.family.rules
        fixed = {name: value for name, value in request.facts.items() if name not in varying}
        fixed |= {"sm": request.device.sm, "sm_count": request.device.sm_count}
        self._first, self._scope = first, _Scope(fixed, varying)
        inferring = (rule for name, rule in rules.infer.items() if name not in request.pinned)
        self._infer = self._scope.varying_of(inferring)
        self._combinations: dict[str, _Combination] = {}

    def choose(
        self, facts: Facts, sizes: Overrides, passed_over: list[Function]
    ) -> tuple[Variant, Geometry, Bucket, bool] | None:
        """Return the variant, geometry, bucket and exactness that the full `choose` would give.

        If this returns None or raises, the caller must use the full `choose`. Functions that it
        would check the arguments against, and then refuse, are added to `passed_over`.
        """
        # The key is a repr, since 1, 1.0 and true are equal but may be different parameters.
        inferred = repr(self._infer(facts)) if self._infer else ""
        if (combination := self._combinations.get(inferred)) is None:
            preferences = Preferences(self._first.family, self._request(facts, sizes))
            preferences = preferences.within(self._first.catalog)
            if preferences.combination is None:
                return None
            combination = _Combination(self._first, preferences, self._scope)
            remember(self._combinations, inferred, combination)
        key = combination.tune_by(facts)
        shortlist = combination.shortlists.get(key, ())
        for option in shortlist:
            if geometry := option.fit(facts, sizes, passed_over):
                return option.variant, geometry, key, combination.exact
        for option in combination.beyond(key, len(shortlist)):
            shortlist += (option,)
            if geometry := option.fit(facts, sizes, passed_over):
                remember(combination.shortlists, key, shortlist)
                return option.variant, geometry, key, combination.exact
        return None

    def as_choice(
        self,
        facts: Facts,
        sizes: Overrides,
        variant: Variant,
        geometry: Geometry,
        key: Bucket,
        exact: bool,
    ) -> Choice:
        """Expand a result of `choose` into a `Choice`, which only observers need."""
        request, bucket = self._request(facts, sizes), tuple(map(as_value, key))
        first = self._first
        return Choice(
            first.catalog,
            first.family,
            request,
            variant,
            bucket,
            geometry,
            first.specialized,
            exact,
        )

    def _request(self, facts: Facts, sizes: Overrides) -> Request:
        first = self._first.request
        known = {**first.facts, **dict(zip(self._scope.varying, facts, strict=True))}
        return Request(first.kernel, first.device, first.pinned, known, *sizes)


@dataclass(frozen=True)
class _Scope:
    """The names that expressions read: some have known values, and the others vary by call."""

    known: Values
    varying: Sequence[str]

    def extended(self, more: Values) -> "_Scope":
        return replace(self, known={**self.known, **more})

    def values(self, facts: Facts) -> Values:
        return dict(zip(self.varying, facts, strict=True), **self.known)

    def each(self, expressions: Iterable[Expression]) -> list[Evaluator]:
        return [expression.given(self.known, self.varying) for expression in expressions]

    def varying_of(self, expressions: Iterable[Expression]) -> Evaluator | None:
        """Return one evaluator for the expressions that vary by call, or None if none does."""
        changing = [item for item in expressions if not item.reads.isdisjoint(self.varying)]
        return _as_tuple(self.each(changing)) if changing else None


class _Combination:
    """The shortlists of one combination of params."""

    def __init__(self, first: Choice, preferences: Preferences, scope: _Scope) -> None:
        self._first, self._preferences, self._scope = first, preferences, scope
        self.exact = preferences.exact
        self._options: dict[tuple[Target, int], _Option] = {}
        self.tune_by = _as_tuple(scope.extended(preferences.params).each(preferences.rules.tune_by))
        self.shortlists: dict[Bucket, tuple[_Option, ...]] = {}

    def beyond(self, key: Bucket, listed: int) -> Iterator["_Option"]:
        """Yield a bucket's options after the first `listed`, which its shortlist has already."""
        # The order is restarted each time, since threads cannot share a half-read iterator.
        return itertools.islice(self._order(tuple(map(as_value, key))), listed, _LONGEST)

    def _order(self, bucket: Bucket) -> Iterator["_Option"]:
        preferences, rules = self._preferences, self._preferences.rules
        assert self._first.catalog is not None
        for target in preferences.targets:
            available = self._first.catalog.ordinals(rules.name, target, preferences.span)
            for ordinal in preferences.order(target, bucket, available):
                if (option := self._options.get((target, ordinal))) is None:
                    if preferences.mismatch(ordinal):
                        continue
                    scope = self._scope.extended(rules.space.values(ordinal))
                    option = _Option(self._first, target, ordinal, scope)
                    remember(self._options, (target, ordinal), option)
                yield option


class _Option:
    """One candidate for one target."""

    variant: Variant
    """It is set by the time that `fit` first returns a geometry."""

    def __init__(self, first: Choice, target: Target, ordinal: int, scope: _Scope) -> None:
        self._rules = rules = first.family.rules
        assert first.catalog is not None
        self._look_up = partial(first.catalog.variant, rules.name, target, ordinal)
        self._device, self._scope = first.request.device, scope
        self._where = scope.each(rules.where)
        self._grid = _as_dim3(scope.each(rules.grid))
        self._blocks = scope.varying_of(filter(None, (*rules.block, *rules.cluster, rules.shared)))
        self._accepted: dict[object, tuple[Any, ...]] = {}
        """Geometries that passed the checks, without their grids, by the values that gave them."""

    def fit(self, facts: Facts, sizes: Overrides, passed_over: list[Function]) -> Geometry | None:
        """Return the call's geometry, or None if this candidate cannot run the call."""
        for condition in self._where:
            if not condition(facts):
                return None
        grid, block, shared = sizes
        key = self._blocks and self._blocks(facts), block, shared, not grid
        if rest := self._accepted.get(key):
            function, (x, y, z) = self.variant.function, grid or self._grid(facts)
            if type(x) is type(y) is type(z) is int and x > 0 and y > 0 and z > 0:
                geometry = tuple.__new__(Geometry, ((x * function.grid_scale, y, z), *rest))
                if not geometry.grid_refusal(function, self._device):
                    return geometry
        # The lookup waits until `where` has passed, since a `jit` catalog compiles what it is asked
        # for.
        if (variant := self._look_up()) is None:
            return None
        self.variant = variant
        geometry = geometry_of(self._rules, sizes, self._scope.values(facts), variant.function)
        if geometry.refusal(variant.function, self._device):
            passed_over.append(variant.function)
            return None
        if not geometry.empty and not geometry.unspecified:
            remember(self._accepted, key, geometry[1:])
        return geometry


def _as_tuple(parts: list[Evaluator]) -> Evaluator:
    """Combine evaluators into one that returns a tuple. Short ones are unrolled, for speed."""
    match parts:
        case [a]:
            return lambda facts: (a(facts),)
        case [a, b]:
            return lambda facts: (a(facts), b(facts))
    return lambda facts: tuple([part(facts) for part in parts])


def _as_dim3(parts: list[Evaluator]) -> Evaluator:
    """Combine up to three evaluators into one that returns (x, y, z), padded with ones."""
    match parts:
        case [x]:
            return lambda facts: (x(facts), 1, 1)
        case [x, y]:
            return lambda facts: (x(facts), y(facts), 1)
    return _as_tuple(parts)
