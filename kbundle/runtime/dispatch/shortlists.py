"""`choose`, for calls that differ only in their sizes, with all that they share done once.

The order of candidates depends only on the params and the bucket, so its beginning is kept for
each pair. A call then evaluates its bucket, the `where` conditions down that list, and one
geometry, in expressions from which the candidate's constants have been folded out.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from kbundle.model.bounded import remember
from kbundle.model.candidates import Bucket
from kbundle.model.catalog import Catalog, Family
from kbundle.model.code import Function, Variant
from kbundle.model.expressions import Expression, Values
from kbundle.model.requests import Request
from kbundle.model.rules import Rules
from kbundle.model.targets import Target
from kbundle.runtime.devices.geometry import Geometry
from kbundle.runtime.dispatch.choice import Choice, Vet
from kbundle.runtime.dispatch.preferences import Preferences, bucket_of
from kbundle.runtime.dispatch.sizing import extents, geometry_of, scaled

_LONGEST = 256


class Shortlists:
    """Serves requests with the same device, `specialize` values and `fixed` facts as `first`."""

    def __init__(self, catalog: Catalog, family: Family, first: Request, fixed: Values) -> None:
        self._catalog, self._family = catalog, family
        self._fixed = {**fixed, "sm": first.device.sm, "sm_count": first.device.sm_count}
        rules = (rule for name, rule in family.rules.infer.items() if name not in first.pinned)
        self._infer = [rule for rule in _given(tuple(rules), self._fixed) if rule.reads]
        self._combinations: dict[object, _Combination] = {}

    def choose(self, request: Request, vet: Vet) -> Choice | None:
        """What `choose` would give. If this returns None or raises, that must be asked instead.

        `vet` sees only the functions that are passed over: the caller packs for the chosen one.
        """
        key = self._infer and repr([rule(request.facts) for rule in self._infer])
        if (combination := self._combinations.get(key or None)) is None:
            preferences = Preferences(self._family, request)
            if preferences.combination is None:
                return None
            combination = _Combination(self._catalog, preferences, self._fixed)
            remember(self._combinations, key or None, combination)
        return combination.choose(request, vet)


class _Combination:
    """The shortlists of one combination of params, by bucket."""

    def __init__(self, catalog: Catalog, preferences: Preferences, fixed: Values) -> None:
        self._catalog, self._preferences, self._fixed = catalog, preferences, fixed
        self._family, self._specialized = preferences.family, bool(preferences.pinned)
        self._tune_by = _given(preferences.rules.tune_by, {**fixed, **preferences.params})
        self._options: dict[tuple[Target, int], _Option] = {}
        self._shortlists: dict[Bucket, tuple[_Option, ...]] = {}

    def choose(self, request: Request, vet: Vet) -> Choice | None:
        bucket = bucket_of(self._tune_by, request.facts)
        shortlist = self._shortlists.get(bucket, ())
        for option in shortlist:
            if found := option.fit(request, vet):
                break
        else:
            if not (found := self._extend(bucket, shortlist, request, vet)):
                return None
        variant, geometry = found
        return Choice(
            self._catalog, self._family, request, variant, bucket, geometry, self._specialized
        )

    def _extend(
        self, bucket: Bucket, shortlist: tuple["_Option", ...], request: Request, vet: Vet
    ) -> tuple[Variant, Geometry] | None:
        # From the start each time, since threads could not share a half-read iterator.
        for option in itertools.islice(self._order(bucket), len(shortlist), _LONGEST):
            shortlist += (option,)
            if found := option.fit(request, vet):
                remember(self._shortlists, bucket, shortlist)
                return found
        return None

    def _order(self, bucket: Bucket) -> Iterator["_Option"]:
        preferences, rules = self._preferences, self._family.rules
        for target in preferences.targets:
            available = self._catalog.ordinals(rules.name, target, preferences.span)
            for ordinal in preferences.order(target, bucket, available):
                if (option := self._options.get((target, ordinal))) is None:
                    if preferences.mismatch(ordinal):
                        continue
                    known = {**self._fixed, **rules.space.values(ordinal)}
                    option = _Option(self._catalog, rules, target, ordinal, known)
                    remember(self._options, (target, ordinal), option)
                yield option


class _Option:
    """One candidate for one target."""

    def __init__(
        self, catalog: Catalog, rules: Rules, target: Target, ordinal: int, known: Values
    ) -> None:
        self._catalog, self._target, self._ordinal = catalog, target, ordinal
        self._rules = rules = replace(
            rules,
            where=_given(rules.where, known),
            grid=_given(rules.grid, known),
            block=_given(rules.block, known),
            cluster=_given(rules.cluster, known),
            shared=rules.shared and rules.shared.given(known),
        )
        beside_grid = (*rules.block, *rules.cluster, rules.shared)
        self._only_grid_varies = not any(item and item.reads for item in beside_grid)
        self._accepted: Geometry | None = None
        """An earlier call's geometry, if the next needs no more than another grid."""

    @cached_property
    def _variant(self) -> Variant | None:
        # Not before `where` has passed, since a `jit` catalog compiles what it is asked for.
        return self._catalog.variant(self._rules.name, self._target, self._ordinal)

    def fit(self, request: Request, vet: Vet) -> tuple[Variant, Geometry] | None:
        for condition in self._rules.where:
            if not condition(request.facts):
                return None
        if (variant := self._variant) is None:
            return None
        if geometry := self._geometry(request, variant.function):
            return variant, geometry
        vet(variant.function)
        return None

    def _geometry(self, request: Request, function: Function) -> Geometry | None:
        usual = self._only_grid_varies and request.block is None and request.shared is None
        if usual and self._accepted:
            grid = request.grid or extents(self._rules.grid, request.facts)
            if grid and 0 not in grid:
                geometry = Geometry._make((scaled(grid, function), *self._accepted[1:]))
                return None if geometry.grid_refusal(function, request.device) else geometry
        geometry = geometry_of(self._rules, request, request.facts, function)
        if geometry.refusal(function, request.device):
            return None
        if usual and not geometry.empty and not geometry.unspecified:
            self._accepted = geometry
        return geometry


def _given(expressions: tuple[Expression, ...], known: Values) -> tuple[Expression, ...]:
    return tuple(expression.given(known) for expression in expressions)
