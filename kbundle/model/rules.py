"""A kernel's dispatch rules: the part of its recipe that is still needed after compilation."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

from kbundle.model.candidates import Candidate, Space, Value, abridged, describe
from kbundle.model.encoding import typed
from kbundle.model.errors import ArgumentError, RecipeError
from kbundle.model.expressions import DEVICE_NAMES, Expression
from kbundle.model.records import Record, stored
from kbundle.model.targets import Target

MAX_SPACE = 1_000_000
"""The most parameter combinations that are ever enumerated for one kernel."""

EXPRESSION_LISTS = ("tune_by", "where", "grid", "block", "cluster")


@dataclass(frozen=True)
class Rules(Record):
    """A kernel's parameters, and the expressions that choose and launch its candidates.

    A candidate is known by its ordinal: its place in declared order, with `params` before `tune`.
    """

    name: str
    targets: tuple[Target, ...]
    args: tuple[str, ...] = ()
    params: Space = field(default_factory=Space)
    tune: Space = field(default_factory=Space)
    infer: Mapping[str, Expression] = field(default_factory=dict)
    tune_by: tuple[Expression, ...] = ()
    where: tuple[Expression, ...] = ()
    grid: tuple[Expression, ...] = ()
    block: tuple[Expression, ...] = ()
    cluster: tuple[Expression, ...] = ()
    shared: Expression | None = None
    strided: tuple[str, ...] = ()
    cooperative: bool = False
    dependent_launch: bool = False
    sample: int | None = None
    passes_extents: bool = False
    """Whether the calling convention hands each array's shape and strides to the kernel."""
    multiples: tuple[str, ...] = field(default=(), metadata=stored(sparse=True))
    """The `params` that only say what an argument is a multiple of.

    A candidate that was compiled for any divisor of such a value can serve the call.
    """

    @cached_property
    def space(self) -> Space:
        return Space(self.params.axes + self.tune.axes)

    @cached_property
    def facts(self) -> tuple[str, ...]:
        """What the expressions read of a call's arguments: `rows`, `x.shape`, ..."""
        lists = (getattr(self, key) for key in EXPRESSION_LISTS)
        expressions = [*self.infer.values(), *itertools.chain(*lists), self.shared]
        reads = {name for expression in expressions if expression for name in expression.reads}
        return tuple(sorted(reads - {*self.space.names, *DEVICE_NAMES}))

    @cached_property
    def shape_dependent(self) -> bool:
        """Whether a call's arguments can rule candidates out."""
        return any(not condition.reads.isdisjoint(self.facts) for condition in self.where)

    def candidate(self, ordinal: int) -> Candidate:
        return Candidate(self.name, self.space.values(ordinal))

    @cached_property
    def split(self) -> Callable[[int], tuple[dict[str, Value], dict[str, Value], str]]:
        """A function from an ordinal to its `params`, `tune` and stable hash.

        It is cached, since many buckets have the same winner.
        """

        def split(ordinal: int) -> tuple[dict[str, Value], dict[str, Value], str]:
            params, tune = divmod(ordinal, self.tune.size)
            return self.params.values(params), self.tune.values(tune), self.candidate(ordinal).hash

        return cache(split)

    @cached_property
    def bucket_names(self) -> tuple[str, ...]:
        return tuple(expression.text for expression in self.tune_by)

    def label(self, ordinal: int) -> str:
        """Describe a candidate just enough to tell it from others with the same `params`."""
        tuned = [name for name, values in self.tune.choices.items() if len(values) > 1]
        return abridged(self.space.values(ordinal), tuned)

    def ordinal(self, params: Mapping[str, Value]) -> int | None:
        return self.space.ordinal(params) if len(params) == len(self.space.names) else None

    def span(self, combination: int) -> range:
        """The ordinals that share one combination of `params`."""
        return range(combination * self.tune.size, (combination + 1) * self.tune.size)

    def combination(self, ordinal: int) -> int:
        return ordinal // self.tune.size

    def declared(self, combination: int, target: Target) -> Iterator[int]:
        """The ordinals that a build compiles, in declared order."""
        if self.sample is None:
            return self._valid(self.span(combination), target)
        return iter(self._sampled(combination, target, self.sample))

    def declares(self, ordinal: int, target: Target) -> bool:
        if self.sample is None:
            return any(True for _ in self._valid([ordinal], target))
        return ordinal in self.declared(self.combination(ordinal), target)

    @cached_property
    def _sampled(self) -> Callable[[int, Target, int], list[int]]:
        return cache(self._draw)

    @cached_property
    def _static(self) -> list[Expression]:
        known = {*self.space.names, "sm"}
        return [condition for condition in self.where if condition.reads <= known]

    def _valid(self, ordinals: Sequence[int], target: Target) -> Iterator[int]:
        for ordinal in ordinals:
            if not self._static or holds(self._static, self.space.values(ordinal), target):
                yield ordinal

    def _draw(self, combination: int, target: Target, count: int) -> list[int]:
        # SHA-256 and not `random`, whose algorithms may change with the Python version.
        span = self.span(combination)
        chosen = set(itertools.islice(self._valid(span[:MAX_SPACE], target), 1))
        seed = Candidate(self.name, self.params.values(combination)).hash
        swapped: dict[int, int] = {}
        for step in range(min(self.tune.size, MAX_SPACE)):
            if len(chosen) >= count:
                break
            noise = int.from_bytes(hashlib.sha256(f"{seed}:{step}".encode()).digest())
            pick = step + noise % (self.tune.size - step)
            chosen.update(self._valid([span[swapped.get(pick, pick)]], target))
            swapped[pick] = swapped.get(step, step)
        return sorted(chosen)

    def to_json(self) -> Any:
        return {key: item for key, item in super().to_json().items() if key != "name"}

    @classmethod
    def read(cls, name: str, data: Any) -> "Rules":
        """Read rules from JSON. Expressions come last, since they use the other fields' names."""
        unparsed = dict[str, Any]({key: [] for key in EXPRESSION_LISTS}, infer={}, shared=None)
        rules = cls.from_json(data | unparsed | {"name": name})

        def parse(text: Any, key: str) -> Expression:
            place = f"kernels.{name}.{key}"
            return Expression.parse(typed(text, str), place, rules.space.names, rules.args)

        lists: dict[str, Any] = {
            key: tuple(parse(text, f"{key}[{i}]") for i, text in enumerate(data[key]))
            for key in EXPRESSION_LISTS
        }
        infer = {key: parse(text, f"infer.{key}") for key, text in data["infer"].items()}
        shared = None if data["shared"] is None else parse(data["shared"], "shared")
        multiples = tuple(name for name in rules.params.names if name in rules.multiples)
        return replace(rules, infer=infer, shared=shared, multiples=multiples, **lists)


def holds(conditions: Sequence[Expression], params: Mapping[str, Value], target: Target) -> bool:
    """Whether conditions on parameters and `sm` are all true on some device that runs `target`."""
    on_device = any("sm" in condition.reads for condition in conditions)
    try:
        return any(
            all(condition({**params, "sm": sm}) for condition in conditions)
            for sm in (target.capabilities if on_device else [target.sm])
        )
    except ArgumentError as error:
        fix = f"Make it valid for {describe(params)} too." if params else "Correct it."
        raise RecipeError(error.cause, fix) from None
