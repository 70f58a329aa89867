"""Chooses a call's candidate: the first usable one in the call's order of preference."""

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

CheckArguments = Callable[[Function], object]
"""A function that raises if the call's arguments do not fit a kernel function."""


@dataclass(frozen=True, eq=False)
class Choice:
    """The candidate and geometry that a request gets."""

    catalog: Catalog | None
    """The catalog that has the variant, or None if a replay has just compiled it."""
    family: Family
    request: Request
    variant: Variant
    bucket: Bucket
    geometry: Geometry
    specialized: bool
    """Whether the caller fixed any `tune` parameter."""
    exact: bool = True
    """False if this is a more general candidate, which assumes less than the arguments allow."""

    @property
    def ideal(self) -> Candidate:
        """The candidate that an exact match would be."""
        asked, got = Preferences(self.family, self.request), self.variant.candidate
        return Candidate(got.kernel, {**got.params, **asked.params, **asked.pinned})


def choose(
    catalog: Catalog, preferences: Preferences, check: CheckArguments | None = None
) -> Choice:
    rules, refusals = preferences.rules, []
    preferences = preferences.within(catalog)
    for target in preferences.targets:
        available = catalog.ordinals(rules.name, target, preferences.span)
        for ordinal in preferences.ordered(target, available):
            if isinstance(
                outcome := consider(catalog, preferences, target, ordinal, check), Choice
            ):
                return outcome
            if outcome:
                refusals.append(f"{rules.label(ordinal)}: {outcome}")
    raise missing(catalog, preferences, refusals)


def consider(
    catalog: Catalog,
    preferences: Preferences,
    target: Target,
    ordinal: int,
    check: CheckArguments | None = None,
) -> Choice | str | None:
    """Return a `Choice` for one candidate, or why it cannot run, or None if it is just absent."""
    family, request = preferences.family, preferences.request
    if (variant := catalog.variant(request.kernel, target, ordinal)) is None:
        return catalog.refusal(request.kernel, target, ordinal)
    if check:
        check(variant.function)
    values = preferences.values(ordinal)
    geometry = geometry_of(family.rules, request.overrides, values, variant.function)
    bucket, specialized = preferences.bucket, bool(preferences.pinned)
    return geometry.refusal(variant.function, request.device) or Choice(
        catalog, family, request, variant, bucket, geometry, specialized, preferences.exact
    )
