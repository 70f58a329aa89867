"""Which candidate a call gets: the first usable one, in the order of its preferences."""

from collections.abc import Callable
from dataclasses import dataclass

from kbundle.model.candidates import Bucket, Candidate
from kbundle.model.catalog import Catalog, Family
from kbundle.model.code import Function, Variant
from kbundle.model.requests import Request
from kbundle.model.targets import Target
from kbundle.runtime.devices.geometry import Geometry
from kbundle.runtime.dispatch.errors import missing
from kbundle.runtime.dispatch.preferences import Preferences
from kbundle.runtime.dispatch.sizing import geometry_of

Vet = Callable[[Function], object]
"""Raises if the call's arguments do not fit a function."""


@dataclass(frozen=True, eq=False)
class Choice:
    catalog: Catalog | None
    """None for what a replay has just compiled."""
    family: Family
    request: Request
    variant: Variant
    bucket: Bucket
    geometry: Geometry
    specialized: bool
    exact: bool = True
    """False if the code assumes less of the arguments than that of the request's own params."""

    @property
    def ideal(self) -> Candidate:
        """The candidate that would assume all that the call allows."""
        asked, got = Preferences(self.family, self.request), self.variant.candidate
        return Candidate(got.kernel, {**got.params, **asked.params, **asked.pinned})


def choose(catalog: Catalog, preferences: Preferences, vet: Vet | None = None) -> Choice:
    rules, refusals = preferences.rules, []
    preferences = preferences.within(catalog)
    for target in preferences.targets:
        available = catalog.ordinals(rules.name, target, preferences.span)
        for ordinal in preferences.ordered(target, available):
            if isinstance(outcome := consider(catalog, preferences, target, ordinal, vet), Choice):
                return outcome
            if outcome:
                refusals.append(f"{rules.label(ordinal)}: {outcome}")
    raise missing(catalog, preferences, refusals)


def consider(
    catalog: Catalog, preferences: Preferences, target: Target, ordinal: int, vet: Vet | None = None
) -> Choice | str | None:
    """One candidate as a choice, or else why it cannot run, or None if it is merely absent."""
    family, request = preferences.family, preferences.request
    if (variant := catalog.variant(request.kernel, target, ordinal)) is None:
        return catalog.refusal(request.kernel, target, ordinal)
    if vet:
        vet(variant.function)
    values = preferences.values(ordinal)
    geometry = geometry_of(family.rules, request.overrides, values, variant.function)
    bucket, specialized = preferences.bucket, bool(preferences.pinned)
    return geometry.refusal(variant.function, request.device) or Choice(
        catalog, family, request, variant, bucket, geometry, specialized, preferences.exact
    )
