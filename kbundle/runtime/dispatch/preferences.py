"""Orders a kernel's candidates by how much a request prefers them.

The order does not depend on what a catalog holds. So if a call got a candidate from the whole
build, it gets the same candidate from any subset that kept it.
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
    """One request's order of preference among a kernel's candidates."""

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
        """The ordinals of the candidates that have this request's `params`."""
        return range(0) if self.combination is None else self.rules.span(self.combination)

    def within(self, catalog: Catalog | None) -> "Preferences":
        """Return the closest preferences that `catalog` has candidates for.

        If it lacks the request's own `params`, smaller `multiples` that still hold are tried,
        largest first. For example, code that assumes a multiple of 4 can serve a multiple of 16. If
        nothing is found, the result is `self`.
        """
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
        """Return the names that expressions can read for one candidate, with their values."""
        if ordinal != self._latest[0]:
            self._latest = ordinal, {**self._given, **self.rules.space.values(ordinal)}
        return self._latest[1]

    def order(self, target: Target, bucket: Bucket, available: Iterable[int]) -> Iterator[int]:
        """Yield the ordinals of the winners, nearest to `bucket` first, then the rest."""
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
        """Yield the `order` for this request's bucket, without the excluded candidates."""
        return self.allowed(self.order(target, self.bucket, available))

    def allowed(self, ordinals: Iterable[int]) -> Iterator[int]:
        return (ordinal for ordinal in ordinals if self.why_excluded(ordinal) is None)

    def why_excluded(self, ordinal: int) -> str | None:
        """Return how `specialize` or `where` rules a candidate out, or None."""
        if mismatch := self.mismatch(ordinal):
            return mismatch
        for condition in self.rules.where:
            if not condition(self.values(ordinal)):
                return f"`{condition.text}` is false"
        return None

    def mismatch(self, ordinal: int) -> str | None:
        """Return how a candidate differs from the values given to `specialize`, or None."""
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
            # Prefer the choice that is spelt the same: `int` and `int32_t` may both be listed, as
            # may 1 and true.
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
    """Convert an expression's result to a value for a bucket or a parameter."""
    return result if isinstance(result, int | float) else str(result)
