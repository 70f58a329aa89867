"""Remembers how a kernel's calls were resolved. No lookup takes a lock.

Calls of one *kind* have the same types and device. Within a kind, a repeated call is looked up
whole, and one with new sizes goes down a shortlist. Whatever is new beyond that, or wrong, is left
to the resolver, so every error comes from there.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from kbundle.model.bounded import remember
from kbundle.model.code import Function, Variant
from kbundle.model.requests import Request
from kbundle.model.rules import Rules
from kbundle.runtime.arguments.calls import Call
from kbundle.runtime.arguments.readers import Kind, Reader, goes_to, reader, varying_facts
from kbundle.runtime.arguments.sizes import NO_OVERRIDES, Overrides
from kbundle.runtime.dispatch.choice import Choice
from kbundle.runtime.dispatch.shortlists import Shortlists
from kbundle.runtime.launch.resolver import Resolution, Resolver

_T = TypeVar("_T")
"""What a candidate is run with: a launcher, or for an operation, a kernel fixed to it."""


class Memo(Generic[_T]):
    """`checked` is as for `Resolver.resolve`."""

    def __init__(self, resolver: Resolver, rules: Rules, *, checked: bool) -> None:
        self._resolver, self._rules, self._checked = resolver, rules, checked
        self.readers: dict[tuple[type, ...], Reader] = {}
        self.kinds: dict[Kind, KindMemo[_T]] = {}
        for source in resolver.chain():
            source.memos.add(rules.name, self)

    def resolve(
        self, call: Call, args: tuple[Any, ...], stream: Any, make: Callable[[Resolution], _T]
    ) -> tuple[_T, Resolution]:
        """Ask the resolver about `call`, which was made of `args` and `stream`, and remember."""
        if (types := tuple(map(type, args))) not in self.readers:
            self.readers[types] = reader(self._rules, types)
        kind, facts, _, _ = self.readers[types](stream, *args)
        # Fetched first, so that an answer which a `clear` overtakes goes where nobody looks.
        memo = KindMemo[_T](self._resolver, call, self._checked)
        if goes_to(kind, call.device):
            memo = self.kinds.setdefault(kind, memo)
        resolution = self._resolver.resolve(call, checked=self._checked)
        return memo.learn(resolution, facts, make), resolution

    def clear(self) -> None:
        self.kinds.clear()


class KindMemo(Generic[_T]):
    """Holds none of a call's arrays, so it keeps no memory alive."""

    def __init__(self, resolver: Resolver, call: Call, checked: bool) -> None:
        self._resolver, self._rules, self._checked = resolver, call.rules, checked
        self._types, self._names = call.types, varying_facts(call.rules)
        self._request = partial(Request, call.rules.name, call.device.profile, call.pinned)
        self.answers: dict[object, tuple[_T, Choice]] = {}
        """By a call's facts, paired with its overrides if it has any."""
        self._runners: dict[int, tuple[_T, Variant]] = {}
        """By the variant's id, which is quicker to hash than its fields."""
        self._fixed: dict[str, Any] = {}
        self._shortlists: Shortlists | None = None

    def answer(
        self, facts: tuple[Any, ...], sizes: Overrides, values: Sequence[Any]
    ) -> tuple[_T, Choice] | None:
        """For a call with new sizes. If this returns None or raises, ask the resolver."""
        if self._shortlists is None:
            return None
        known = dict(zip(self._names, facts, strict=True), **self._fixed)
        choice = self._shortlists.choose(self._request(known, *sizes), partial(self._vet, values))
        if choice is None or id(choice.variant) not in self._runners:
            return None
        if observers := self._resolver.observers:
            if any(observer.wants_call(choice) for observer in observers):
                return None
            for observer in observers:
                observer.chose(choice)
        runner = self._runners[id(choice.variant)][0]
        return remember(self.answers, _key(facts, sizes), (runner, choice))

    def learn(
        self, resolution: Resolution, facts: tuple[Any, ...], make: Callable[[Resolution], _T]
    ) -> _T:
        choice = resolution.choice
        if not resolution.repeatable:
            return make(resolution)
        if id(choice.variant) not in self._runners:
            self._runners[id(choice.variant)] = make(resolution), choice.variant
        runner = self._runners[id(choice.variant)][0]
        remember(self.answers, _key(facts, resolution.call.overrides), (runner, choice))
        own, known = resolution.resolver is self._resolver, choice.request.facts
        # A kind that lacks a fact, as an address lacks a shape, is too rare to be worth a list.
        if self._shortlists is None and own and all(name in known for name in self._names):
            self._fixed = {name: known[name] for name in known.keys() - self._names}
            self._shortlists = Shortlists(
                choice.catalog, choice.family, choice.request, self._fixed
            )
        return runner

    def _vet(self, values: Sequence[Any], function: Function) -> None:
        if not self._checked:
            return
        if (packing := self._resolver.known_packing(self._rules, self._types, function)) is None:
            raise LookupError("the arguments' types have not been checked against this function")
        packing.pack(values)


def _key(facts: tuple[Any, ...], sizes: Overrides) -> object:
    return facts if sizes == NO_OVERRIDES else (facts, sizes)
