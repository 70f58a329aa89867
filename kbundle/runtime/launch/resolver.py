"""Resolves a call to a candidate. This is the only path that does, and `Observer` watches it."""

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
"""A function that runs an operation's call, with the kernel fixed to the given parameters."""


class Observer:
    """The hooks by which recording, the miss log and tuning watch and steer a resolver."""

    def family(self, kernel: str, stored: Family | None) -> Family | None:
        """Return the rules and winners to dispatch by, in place of the `stored` ones."""
        return stored

    def wants_call(self, choice: Choice) -> bool:
        """Whether `before` must see a call with new sizes that would get this choice."""
        return False

    def before(self, resolver: "Resolver", call: Call, operation: Operation | None) -> None:
        """Called before a launch is resolved in full, and so not when a memo has the answer."""

    def chose(self, choice: Choice) -> None:
        """Called when a call has been resolved, unless it repeats a remembered call."""

    def missed(self, request: Request, error: KernelMissingError) -> "Resolver | None":
        """Called when a request has no candidate. Return a resolver to replace the fallback."""
        return None


@dataclass(frozen=True)
class Resolution:
    resolver: "Resolver"
    """The resolver that had the candidate, which may be a fallback."""
    call: Call
    choice: Choice
    repeatable: bool = True
    """Whether a memo may give this answer to the same call again."""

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
        """Yield this resolver, and then its fallbacks in order."""
        yield self
        if self.fallback:
            yield from self.fallback.chain()

    def family(self, kernel: str) -> Family | None:
        """Return a kernel's rules and winners, or None if it is unknown.

        A kernel that only a fallback has gets that fallback's rules with no targets, so its calls
        miss here and go on to the fallback.
        """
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
        """Choose a candidate for `call`, from the catalog or else from a fallback.

        `checked` also checks the arguments against the function's signature. An operation turns
        that off, since its arguments need not be the ones that it launches with.
        """

        def check(function: Function) -> None:
            self.packing(call, function).pack(call.values)

        preferences = self.preferences(call)
        try:
            choice = choose(self.catalog, preferences, check if checked else None)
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
        """Check the arguments' types, and return the layout that calls with those types share."""
        if not (packing := self.known_packing(call.rules, call.types, function)):
            packing = Packing.checked(call, function)
            # The entry holds the function, so that no other object can reuse its id.
            remember(
                self._packings, (call.rules.name, call.types, id(function)), (function, packing)
            )
        return packing

    def known_packing(self, rules: Rules, types: object, function: Function) -> Packing | None:
        return self._packings.get((rules.name, types, id(function)), (None, None))[1]


def _reads_the_same(one: Rules, other: Rules) -> bool:
    """Whether calls that share a memo's key under `one` also resolve alike under `other`."""
    return (one.args, one.facts, one.passes_extents) == (
        other.args,
        other.facts,
        other.passes_extents,
    )
