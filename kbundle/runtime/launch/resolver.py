"""The one path from a call to a candidate, and the one interface by which it is watched."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from kbundle.model.bounded import remember
from kbundle.model.candidates import Value
from kbundle.model.catalog import Catalog, Family
from kbundle.model.code import Function, Variant
from kbundle.model.errors import KernelMissingError
from kbundle.model.requests import Request
from kbundle.model.rules import Rules
from kbundle.runtime.arguments.calls import Call
from kbundle.runtime.arguments.packing import Packing
from kbundle.runtime.devices.device import Device
from kbundle.runtime.dispatch.choice import Choice, choose
from kbundle.runtime.dispatch.preferences import Preferences
from kbundle.runtime.launch.dependents import Dependents
from kbundle.runtime.launch.launcher import Launcher
from kbundle.runtime.launch.residency import Residency, Resident
from kbundle.runtime.launch.variables import Assignments

Operation = Callable[[Mapping[str, Value]], object]
"""Runs an operation on its call's arguments, with the kernel fixed to these parameters."""


class Observer:
    """How recording, the miss log and tuning follow a library's resolver, and steer it."""

    def family(self, kernel: str, stored: Family | None) -> Family | None:
        """The rules and winners to dispatch by."""
        return stored

    def wants_call(self, choice: Choice) -> bool:
        """Whether `before` must see a call with new sizes that would get this choice."""
        return False

    def before(self, resolver: "Resolver", call: Call, operation: Operation | None) -> None:
        """A call that is to be launched is about to be resolved in full."""

    def chose(self, choice: Choice) -> None:
        """A call that is no repeat has been resolved."""

    def missed(self, request: Request, error: KernelMissingError) -> "Resolver | None":
        """There is no candidate. A resolver that is returned takes the fallback's place."""
        return None


@dataclass(frozen=True)
class Resolution:
    resolver: "Resolver"
    """The one that had the candidate, which may be a fallback."""
    call: Call
    choice: Choice
    repeatable: bool = True
    """Whether the same call may get the same answer again without asking."""

    def load(self) -> Resident:
        return self.resolver.load(self.call.device, self.choice.variant)

    def packing(self) -> Packing:
        return self.resolver.packing(self.call, self.choice.variant.function)

    def launcher(self) -> Launcher:
        return Launcher(self.call.device, self.choice.variant, self.packing(), self.load())


class Resolver:
    def __init__(
        self,
        catalog: Catalog,
        fallback: "Resolver | None" = None,
        observers: Sequence[Observer] = (),
    ) -> None:
        self.catalog = catalog
        self.fallback = fallback
        self.observers = tuple(observers)
        self.memos = Dependents()
        self.assignments = Assignments()
        self.residency = Residency(catalog.module, self.assignments.apply, self.memos.clear)
        self.misses = 0
        self._packings: dict[object, tuple[Function, Packing]] = {}

    def chain(self) -> Iterator["Resolver"]:
        """This resolver, and its fallbacks in order."""
        yield self
        if self.fallback:
            yield from self.fallback.chain()

    def family(self, kernel: str) -> Family | None:
        """A kernel that only the fallback has gets its rules and no targets, so calls miss."""
        family = self.catalog.family(kernel)
        for observer in self.observers:
            family = observer.family(kernel, family)
        if family is None and self.fallback and (other := self.fallback.family(kernel)):
            return Family(replace(other.rules, targets=()))
        return family

    def announce(self, call: Call, operation: Operation | None = None) -> None:
        """Let the observers act on a call that is to be launched, before it is resolved."""
        for observer in self.observers:
            observer.before(self, call, operation)

    def resolve(self, call: Call, *, checked: bool = True) -> Resolution:
        """`checked` holds the arguments to the signature, which an operation's need not fit."""

        def vet(function: Function) -> None:
            self.packing(call, function).pack(call.values)

        preferences = self.preferences(call)
        try:
            choice = choose(self.catalog, preferences, vet if checked else None)
        except KernelMissingError as error:
            self.misses += 1
            offers = [observer.missed(preferences.request, error) for observer in self.observers]
            other = next(filter(None, offers), self.fallback)
            family = other.family(call.rules.name) if other else None
            if not (other and family) or len(family.rules.args) not in (0, len(call.args)):
                raise
            found = other.resolve(replace(call, rules=family.rules), checked=checked)
            same = _reads_the_same(call.rules, family.rules)
            return found if same else replace(found, repeatable=False)
        for observer in self.observers:
            observer.chose(choice)
        return Resolution(self, call, choice)

    def preferences(self, call: Call) -> Preferences:
        return Preferences(self.family(call.rules.name) or Family(call.rules), call.request())

    def load(self, device: Device, variant: Variant) -> Resident:
        return self.residency.acquire(device, variant)

    def packing(self, call: Call, function: Function) -> Packing:
        """Checks the arguments' types. Calls that differ only in values and sizes share one."""
        if not (packing := self.known_packing(call.rules, call.types, function)):
            packing = Packing.checked(call, function)
            # The function is held, so that its id stays its own.
            remember(
                self._packings, (call.rules.name, call.types, id(function)), (function, packing)
            )
        return packing

    def known_packing(self, rules: Rules, types: object, function: Function) -> Packing | None:
        return self._packings.get((rules.name, types, id(function)), (None, None))[1]


def _reads_the_same(one: Rules, other: Rules) -> bool:
    """Whether calls that look alike under `one` also do under `other`."""
    return (one.args, one.facts, one.passes_extents) == (
        other.args,
        other.facts,
        other.passes_extents,
    )
