"""Remembers how a kernel's calls were resolved. No lookup takes a lock.

Calls of one *kind* have the same argument types and device. Within a kind, a repeated call is found
by one lookup, and a call with new sizes goes down a shortlist. Any other call, and any invalid one,
is left to the resolver, so every error comes from there.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from kbundle.model.bounded import remember
from kbundle.model.code import Function, Variant
from kbundle.model.requests import NO_OVERRIDES, Overrides
from kbundle.model.rules import Rules
from kbundle.runtime.arguments.calls import Call
from kbundle.runtime.arguments.readers import Kind, Readers, matches_device, varying_facts
from kbundle.runtime.devices.geometry import Geometry
from kbundle.runtime.dispatch.choice import Choice
from kbundle.runtime.dispatch.shortlists import Facts, Shortlists
from kbundle.runtime.launch.resolver import Resolution, Resolver
from kbundle.runtime.launch.uses import listeners

_T = TypeVar("_T")
"""What a candidate is run with: a launcher, or for an operation, a kernel fixed to it."""
Answer = tuple[_T, Geometry, Choice | None]
"""A runner, a geometry and a choice. The choice may be None while nothing is listening."""


class Memo(Generic[_T]):
    """One kernel's remembered answers, by kind of call.

    `checked` is as for `Resolver.resolve`, and `launching` as for `Call.of`.
    """

    def __init__(
        self, resolver: Resolver, rules: Rules, *, checked: bool, launching: bool = True
    ) -> None:
        self._resolver, self._checked = resolver, checked
        self.readers = Readers(rules, launching=launching)
        self.kinds: dict[Kind, KindMemo[_T]] = {}
        for source in resolver.chain():
            source.memos.add(rules.name, self)

    def resolve(
        self, call: Call, args: tuple[Any, ...], stream: Any, make: Callable[[Resolution], _T]
    ) -> tuple[_T, Resolution]:
        """Resolve `call`, which was made from `args` and `stream`, and remember the answer."""
        kind, facts, _, _ = self.readers.by_type(stream, args)
        # The memo is fetched before resolving. If a `clear` comes in between, the stale answer then
        # goes into a memo that nothing reads.
        memo = KindMemo[_T](self._resolver, call, self._checked)
        if matches_device(kind, call.device):
            memo = self.kinds.setdefault(kind, memo)
        resolution = self._resolver.resolve(call, checked=self._checked)
        return memo.learn(resolution, facts, make), resolution

    def clear(self) -> None:
        self.kinds.clear()


class KindMemo(Generic[_T]):
    """The answers for one kind of call. It holds no arrays, so it keeps no memory alive."""

    def __init__(self, resolver: Resolver, call: Call, checked: bool) -> None:
        self._resolver, self._observers = resolver, resolver.observers
        self._rules, self._types, self._checked = call.rules, call.types, checked
        self.device = call.device
        self.answers: dict[object, Answer[_T]] = {}
        """The key is a call's facts, paired with its overrides if it has any."""
        self._runners: dict[int, tuple[_T, Variant]] = {}
        """The key is the variant's id, which is quicker to hash than its fields."""
        self._shortlists: Shortlists | None = None

    def answer(self, facts: Facts, sizes: Overrides, values: Sequence[Any]) -> Answer[_T] | None:
        """Answer a call with new sizes. If this returns None or raises, ask the resolver."""
        passed_over: list[Function] = []
        shortlists = self._shortlists
        if not (shortlists and (found := shortlists.choose(facts, sizes, passed_over))):
            return None
        if not (known := self._runners.get(id(found[0]))):
            return None
        if passed_over and not self._check_arguments(passed_over, values):
            return None
        choice = None
        if listeners or self._observers:
            choice = shortlists.as_choice(facts, sizes, *found)
            if any(observer.wants_call(choice) for observer in self._observers):
                return None
            # Observers must not hear of a call that will be refused for its values.
            if self._observers and not self._check_arguments([found[0].function], values):
                return None
            for observer in self._observers:
                observer.chose(choice)
        key = facts if sizes is NO_OVERRIDES else (facts, sizes)
        return remember(self.answers, key, (known[0], found[1], choice))

    def learn(self, resolution: Resolution, facts: Facts, make: Callable[[Resolution], _T]) -> _T:
        choice, sizes = resolution.choice, resolution.call.overrides
        if not resolution.repeatable:
            return make(resolution)
        if id(choice.variant) not in self._runners:
            self._runners[id(choice.variant)] = make(resolution), choice.variant
        runner = self._runners[id(choice.variant)][0]
        key = facts if sizes is NO_OVERRIDES else (facts, sizes)
        remember(self.answers, key, (runner, choice.geometry, choice))
        if self._shortlists is None and resolution.resolver is self._resolver:
            varying = varying_facts(self._rules)
            # A kind may lack a fact, as a bare address lacks a shape. That is too rare to be worth
            # shortlists.
            if all(name in choice.request.facts for name in varying):
                self._shortlists = Shortlists(choice, varying)
        return runner

    def _check_arguments(self, functions: list[Function], values: Sequence[Any]) -> bool:
        """Raise if the values do not fit one of the functions.

        Return False if the arguments' types have not yet been checked against one of them.
        """
        for function in functions if self._checked else ():
            if not (packing := self._resolver.known_packing(self._rules, self._types, function)):
                return False
            packing.pack(values)
        return True
