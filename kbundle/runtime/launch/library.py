"""Defines `Library`: a set of kernels, with control over which of them are loaded."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from kbundle.model.candidates import Candidate
from kbundle.model.code import Variable, Variant
from kbundle.model.dtypes import DTYPES
from kbundle.model.errors import ArgumentError, KernelMissingError, UsageError, suggestion
from kbundle.model.targets import fitting
from kbundle.runtime.arguments.arrays import dtype_name
from kbundle.runtime.devices.current import current_device, reachable
from kbundle.runtime.devices.device import Device
from kbundle.runtime.dispatch.errors import no_target
from kbundle.runtime.launch.kernel import Kernel
from kbundle.runtime.launch.residency import Loaded
from kbundle.runtime.launch.resolver import Resolver
from kbundle.runtime.launch.uncopyable import Uncopyable


@dataclass(frozen=True)
class Stats:
    """A snapshot of the counters of a library, or of a served bundle."""

    compiles: int
    """How many candidates were compiled. Those found in the cache are not counted."""
    loads: int
    """How many modules were loaded on a device."""
    misses: int
    """How many calls found no candidate. A repeated call that a fallback serves counts once."""
    resident_bytes: int
    """The size of the modules now loaded, over all devices."""


class Library(Uncopyable):
    """A set of kernels, as `kbundle.load` and `kbundle.jit` return it.

    `library["name"]` gives a kernel, and `names` lists them. A candidate is loaded on a device when
    it is first used there, and stays resident until it is evicted. A library is safe to use from
    any thread, on any device.
    """

    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver
        self._catalog = resolver.catalog
        self._residency = resolver.residency
        self._kernels: dict[str, Kernel] = {}

    def __getitem__(self, name: str) -> Kernel:
        """Return the kernel with this name, or raise `KernelMissingError`."""
        if name not in self._kernels:
            if not isinstance(name, str) or (family := self._resolver.family(name)) is None:
                raise KernelMissingError(
                    f"{self._catalog.label} has no kernel named {name!r}.",
                    suggestion(str(name), self.names),
                )
            self._kernels.setdefault(name, Kernel(self._resolver, family.rules, {}))
        return self._kernels[name]

    __iter__ = None
    """A library is not iterable, since `in` takes a hash and `[]` takes a name. Use `names`."""

    @property
    def names(self) -> tuple[str, ...]:
        """The sorted names of the kernels, including those of the fallbacks."""
        return tuple(sorted({name for r in self._resolver.chain() for name in r.catalog.kernels()}))

    @property
    def stats(self) -> Stats:
        """This library's counters so far. A fallback keeps its own."""
        size = sum(module.size for module in self._residency.modules())
        return Stats(self._catalog.compiles, self._residency.loads, self._resolver.misses, size)

    def preload(self, *, device: int | None = None) -> None:
        """Load every candidate that runs on a GPU, by default the current one.

        A `jit` library compiles them all first.
        """
        where = current_device(device)
        for variant in self._runnable(where):
            self._residency.acquire(where, variant)

    def __contains__(self, hash: object) -> bool:
        """Whether a candidate, or the one with this stable hash, is resident on any device."""
        return any(
            hash in (candidate.hash, candidate) for candidate in self._residency.candidates()
        )

    def evict(self, hash: str | Candidate) -> bool:
        """Evict a candidate, given itself or its stable hash, and return whether it was evicted.

        The next call that needs it loads it again. Its module is unloaded, after work in flight,
        once no other candidate, prepared launch or graph needs that module. A candidate whose
        module writes a `__device__` variable is never evicted.
        """
        return bool(self._residency.evict([hash.hash if isinstance(hash, Candidate) else hash]))

    def retain(self, predicate: Callable[[Candidate], object]) -> int:
        """Evict each resident candidate for which `predicate` is false, and return how many."""
        resident = sorted(self._residency.candidates(), key=str)
        return self._residency.evict([c.hash for c in resident if not predicate(c)])

    def clear(self) -> int:
        """Evict all the candidates that `evict` would, and return how many.

        Idle workspaces are freed too.
        """
        devices = {module.device for module in self._residency.modules()}
        evicted = self.retain(lambda _: False)
        for device in devices:
            device.memory.trim()
        return evicted

    def set_global(self, name: str, value: Any) -> None:
        """Set a `__constant__`, `__device__` or `__managed__` variable, by its C++ name.

        The value is written to every module that has the variable, on every GPU and in fallbacks,
        both now and when a module loads later. It is a number, or else NumPy data, ctypes data or
        bytes of the variable's size. Writing to a loaded module waits for work in flight.
        """
        declared = self._declarations(name)
        for resolver in self._resolver.chain():
            with resolver.residency.lock:
                copies = _copies(resolver, name)
                resolver.assignments.assign(name, value, declared + [v for _, v in copies])
                for module, _ in copies:
                    module.device.synchronize()
                    resolver.assignments.apply(module, only=name)

    def get_global(self, name: str, dtype: Any = None, *, device: int | None = None) -> Any:
        """Return a variable's value as bytes or, given a `dtype`, as a flat NumPy array.

        `device` picks the GPU to read from. Raises `UsageError` if several loaded modules have
        copies of the variable that may differ.
        """
        self._declarations(name)
        with ExitStack() as locks:
            for resolver in self._resolver.chain():
                locks.enter_context(resolver.residency.lock)
            if not self._readable(name, device):
                self._load_owner(name, current_device(device))
            copies = self._readable(name, device)
            written = len(copies) > 1 and any(variable.written for _, variable in copies)
            values = set() if written else {module.read(variable) for module, variable in copies}
        if not copies:
            raise UsageError(
                f"get_global({name!r}): no loaded module has it.", "Warm a kernel that uses it."
            )
        if len(values) != 1:
            raise UsageError(
                f"get_global({name!r}) is ambiguous: {len(copies)} loaded modules each have their "
                "own copy.",
                "Pass device=, or give the kernels that use it one source and macro set.",
            )
        data = values.pop()
        return data if dtype is None else _as_array(name, data, dtype_name(dtype))

    def __copy__(self) -> "Library":
        return self

    def __repr__(self) -> str:
        return f"<kbundle.Library {self._catalog.label}>"

    def _runnable(self, device: Device) -> Iterator[Variant]:
        """Yield each candidate that the device can run, for the best target that has it."""
        families = [f for name in self._catalog.kernels() if (f := self._catalog.family(name))]
        targets = {target for family in families for target in family.rules.targets}
        if not fitting(targets, device.profile.sm):
            raise no_target(f"{self._catalog.label} has nothing", targets, device.profile)
        for rules in (family.rules for family in families):
            seen: set[int] = set()
            for target in fitting(rules.targets, device.profile.sm):
                present = self._catalog.ordinals(rules.name, target, range(rules.space.size))
                ordinals = [ordinal for ordinal in present if ordinal not in seen]
                self._catalog.prefetch(rules.name, target, ordinals)
                for ordinal in ordinals:
                    if variant := self._catalog.variant(rules.name, target, ordinal):
                        seen.add(ordinal)
                        yield variant

    def _declarations(self, name: str) -> list[Variable]:
        found = [resolver.catalog.variables(name) for resolver in self._resolver.chain()]
        if all(variables == [] for variables in found):
            raise ArgumentError(
                f"{self._catalog.label} has no `__device__` or `__constant__` variable named "
                f"{name!r}.",
                "Give its name in C++, with its namespaces.",
            )
        return [variable for variables in found for variable in variables or ()]

    def _readable(self, name: str, ordinal: int | None) -> list[tuple[Loaded, Variable]]:
        copies = [copy for resolver in self._resolver.chain() for copy in _copies(resolver, name)]
        if ordinal is None and reachable(0):
            return [copy for copy in copies if copy[0].device.ordinal is not None]
        return [copy for copy in copies if copy[0].device is current_device(ordinal)]

    def _load_owner(self, name: str, device: Device) -> None:
        """Load the first candidate whose module has the variable `name`."""
        for variant in self._runnable(device):
            if any(v.name == name for v in self._catalog.module(variant.module).variables):
                self._residency.acquire(device, variant)
                return


def _copies(resolver: Resolver, name: str) -> list[tuple[Loaded, Variable]]:
    modules = resolver.residency.modules()
    return [(module, v) for module in modules for v in module.variables if v.name == name]


def _as_array(name: str, data: bytes, dtype: str) -> Any:
    from kbundle.runtime.arguments.host import elements

    count, rest = divmod(len(data), itemsize := DTYPES[dtype].size)
    if rest:
        raise ArgumentError(
            f"get_global({name!r}): {len(data)} bytes are not whole {dtype}s.",
            "Pass the variable's own dtype, or leave `dtype` out to get its bytes.",
        )
    return elements(bytearray(data), dtype, itemsize, (count,))
