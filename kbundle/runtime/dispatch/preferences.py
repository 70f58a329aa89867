"""The order in which a request would like a kernel's candidates.

It does not depend on what a catalog holds. So whatever a call got from the whole build, it also
gets from any subset that kept it.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from kbundle.model.candidates import Bucket, Value, encode, spell
from kbundle.model.catalog import Catalog, Family
from kbundle.model.errors import ArgumentError, listing
from kbundle.model.requests import Request
from kbundle.model.targets import Target, fitting


class Preferences:
    """The candidates that one request would like, best first."""

    def __init__(
        self, family: Family, request: Request, weaker: Mapping[str, Value] | None = None
    ) -> None:
        """`weaker` has values for `multiples` that assume less than the request allows."""
        self.exact = weaker is None
        self.family, self.rules, self.request = family, family.rules, request
        device = request.device
        self.targets = fitting(self.rules.targets, device.sm)
        self._given = {**request.facts, "sm": device.sm, "sm_count": device.sm_count}
        self.params = {name: self._param(name) for name in self.rules.params.names}
        self.params.update(weaker or {})
        self.combination = self.rules.params.ordinal(self.params)
        self.pinned = {name: v for name, v in request.pinned.items() if name not in self.params}
        values = {**self._given, **self.params}
        self._latest = -1, values
        self.bucket: Bucket = ()
        if self.combination is not None:
            self.bucket = tuple(as_value(key(values)) for key in self.rules.tune_by)

    @property
    def span(self) -> range:
        return range(0) if self.combination is None else self.rules.span(self.combination)

    def within(self, catalog: Catalog | None) -> "Preferences":
        """These, or if none is in `catalog`, those there that assume the most and nothing false."""
        names = [name for name in self.rules.multiples if name not in self.request.pinned]
        if not (names and catalog) or self._is_in(catalog):
            return self
        divisors = (_divisors(self.params[n], self.rules.params.choices[n]) for n in names)
        for values in sorted(itertools.product(*divisors), key=math.prod, reverse=True):
            weaker = Preferences(self.family, self.request, dict(zip(names, values, strict=True)))
            if weaker._is_in(catalog):
                return weaker
        return self

    def values(self, ordinal: int) -> dict[str, Any]:
        if ordinal != self._latest[0]:
            self._latest = ordinal, {**self._given, **self.rules.space.values(ordinal)}
        return self._latest[1]

    def order(self, target: Target, bucket: Bucket, available: Iterable[int]) -> Iterator[int]:
        """The winners, nearest to `bucket` first, and then the rest of `available`."""
        if len(self.pinned) == len(self.rules.tune.names):
            if (only := self.rules.space.ordinal({**self.params, **self.pinned})) is not None:
                yield only
            return
        winners = set()
        index = self.family.winner_index(self.span, self.request.device, target)
        for ordinal in index.nearest_first(bucket):
            winners.add(ordinal)
            yield ordinal
        yield from (ordinal for ordinal in available if ordinal not in winners)

    def ordered(self, target: Target, available: Iterable[int]) -> Iterator[int]:
        """The `order` for this request's bucket, less what is ruled out."""
        return self.allowed(self.order(target, self.bucket, available))

    def allowed(self, ordinals: Iterable[int]) -> Iterator[int]:
        return (ordinal for ordinal in ordinals if self.objection(ordinal) is None)

    def objection(self, ordinal: int) -> str | None:
        if mismatch := self.mismatch(ordinal):
            return mismatch
        for condition in self.rules.where:
            if not condition(self.values(ordinal)):
                return f"`{condition.text}` is false"
        return None

    def mismatch(self, ordinal: int) -> str | None:
        """How a candidate differs from what `specialize` was given."""
        for name, value in self.pinned.items():
            values = self.values(ordinal)
            if name not in values or encode(values[name]) != encode(value):
                return f"{name} is not {spell(value)}"
        return None

    def _is_in(self, catalog: Catalog) -> bool:
        each = (catalog.ordinals(self.rules.name, target, self.span) for target in self.targets)
        return any(True for ordinals in each for _ in ordinals)

    def _param(self, name: str) -> Value:
        choices = self.rules.params.choices[name]
        if name in self.request.pinned:
            return self.request.pinned[name]
        if name in self.rules.infer:
            inferred = self.rules.infer[name](self._given)
            # The same spelling first: `int` and `int32_t` may both be listed, as may 1 and true.
            matches = [choice for choice in choices if inferred == choice]
            exact = [c for c in matches if len(matches) == 1 or spell(c) == spell(inferred)]
            return (exact or matches or [as_value(inferred)])[0]
        if len(choices) > 1:
            raise ArgumentError(
                f"{self.rules.name}: the call does not say which {name} it needs "
                f"({listing(map(spell, choices))}).",
                f"Use .specialize({name}=...), or add an `infer` rule to the recipe.",
            )
        return choices[0]


def _divisors(multiple: Value, choices: Iterable[Value]) -> list[int]:
    if type(multiple) is not int:
        return []
    return [item for item in choices if type(item) is int and item > 0 and multiple % item == 0]


def as_value(result: object) -> Value:
    """What an expression's result counts as, in a bucket or as a parameter."""
    return result if isinstance(result, int | float) else str(result)
