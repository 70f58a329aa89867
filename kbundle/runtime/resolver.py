"""The one path from a call to a candidate, which warming, preparing, tuning and launching share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Protocol

from kbundle.model.candidates import Value
from kbundle.model.catalog import Catalog, Family
from kbundle.model.code import Function
from kbundle.model.errors import KernelMissingError
from kbundle.model.requests import Request
from kbundle.model.rules import Rules
from kbundle.runtime.arrays import Array
from kbundle.runtime.calls import Call
from kbundle.runtime.dispatch import Choice, Preferences, choose
from kbundle.runtime.packing import Packing
from kbundle.runtime.plan import Plan
from kbundle.runtime.residency import Residency, Resident
from kbundle.runtime.variables import Assignments

Operation = Callable[[Mapping[str, Value]], object]
"""Runs an operation on its call's arguments, with the kernel fixed to these parameters."""


class DroppedError(KernelMissingError):
    """A miss that has been reported. The call does nothing, so that later misses show too."""


class Monitor:
    """Told of each resolution. Calls that a memo answers are not resolved again."""

    def family(self, kernel: str, stored: Family | None) -> Family | None:
        """The rules and winners to dispatch by."""
        return stored

    def chose(self, wish: Preferences, choice: Choice) -> None:
        pass

    def missed(self, request: Request, error: KernelMissingError) -> None:
        pass


class Tuner(Protocol):
    def family(self, family: Family) -> Family:
        """`family`, with the winners found so far."""

    def settle(self, resolver: "Resolver", call: Call, operation: Operation | None) -> None:
        """Race the candidates for this call, if its bucket has no winner yet."""


@dataclass(frozen=True)
class Resolution:
    resolver: "Resolver"
    """The one that had the candidate, which may be a fallback."""
    call: Call
    choice: Choice
    packing: Packing | None

    def load(self) -> Resident:
        return self.resolver.residency.acquire(self.call.device, self.choice.variant)

    def plan(self) -> Plan:
        packing = self.packing or self.resolver.packing(self.call, self.choice.variant.function)
        return Plan(self.call, self.choice, packing, self.load())


class Resolver:
    def __init__(
        self,
        catalog: Catalog,
        fallback: "Resolver | None" = None,
        monitor: Monitor | None = None,
        tuner: Tuner | None = None,
    ) -> None:
        self.catalog = catalog
        self.fallback = fallback
        self.monitor = monitor or Monitor()
        self.tuner = tuner
        self.assignments = Assignments()
        self.residency = Residency(catalog, self.assignments.apply)
        self.misses = 0
        self._packings: dict[object, tuple[Function, Packing]] = {}

    def family(self, kernel: str) -> Family | None:
        """A kernel that only the fallback has gets its rules and no targets, so calls miss."""
        family = self.monitor.family(kernel, self.catalog.family(kernel))
        if family is None and self.fallback and (other := self.fallback.family(kernel)):
            return Family(replace(other.rules, targets=()))
        return self.tuner.family(family) if family and self.tuner else family

    def resolve(self, call: Call, *, checked: bool = True) -> Resolution:
        """`checked` holds the arguments to the signature, which an operation's need not fit."""
        packings = []

        def vet(function: Function) -> None:
            packings.append(self.packing(call, function))
            packings[-1].pack(call.values)

        wish = self.preferences(call)
        try:
            choice = choose(self.catalog, wish, vet if checked else None)
        except KernelMissingError as error:
            self.misses += 1
            self.monitor.missed(wish.request, error)
            other = self.fallback.family(call.rules.name) if self.fallback else None
            if not (self.fallback and other) or len(other.rules.args) not in (0, len(call.args)):
                raise
            return self.fallback.resolve(replace(call, rules=other.rules), checked=checked)
        self.monitor.chose(wish, choice)
        return Resolution(self, call, choice, packings[-1] if checked else None)

    def preferences(self, call: Call) -> Preferences:
        return Preferences(self.family(call.rules.name) or Family(call.rules), call.request())

    def packing(self, call: Call, function: Function) -> Packing:
        """Checks the arguments' types. Calls that differ only in values and shapes share one."""
        if call.rules.passes_extents:
            return Packing(call, function)
        kinds = (value._kind if isinstance(value, Array) else type(value) for value in call.args)
        if known := self._packings.get(key := (call.rules.name, id(function), *kinds)):
            return known[1]
        packing = Packing(call, function)
        self._packings[key] = function, packing  # Held, so that its id stays its own.
        return packing

    def settle(self, call: Call, operation: Operation | None = None) -> None:
        if self.tuner:
            self.tuner.settle(self, call, operation)


def reads_the_same(one: Rules, other: Rules) -> bool:
    """Whether a fingerprint taken under `one` also determines the outcome under `other`."""
    return (one.args, one.facts, one.passes_extents) == (
        other.args,
        other.facts,
        other.passes_extents,
    )
