"""Tracks which modules are loaded on which devices, and when a module may be unloaded.

Whatever can launch a module's code holds a `Lease` on it: a resident candidate, a remembered call,
a prepared launch or a graph. Eviction gives up leases, and then unloads the modules that have none
left. So a launch needs no lock, and no finaliser ever unloads.
"""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from kbundle.model.candidates import Candidate
from kbundle.model.code import Module, Variable, Variant
from kbundle.model.errors import Error
from kbundle.model.targets import Target
from kbundle.runtime.devices.device import Device
from kbundle.system.locks import Lock


class Lease:
    """Keeps a module loaded for as long as it lives."""


@dataclass(eq=False)
class Loaded:
    """A module that is loaded on a device."""

    device: Device
    handle: Any
    size: int
    variables: tuple[Variable, ...]
    stateful: bool
    lease: Callable[[], Lease | None] = lambda: None
    in_foreign_graph: bool = False
    """Whether another library's graph has captured its code. If so, it is never unloaded."""

    def write(self, variable: Variable, data: bytes) -> None:
        self.device.write(self.device.variable(self.handle, variable.symbol), data)

    def read(self, variable: Variable) -> bytes:
        address = self.device.variable(self.handle, variable.symbol)
        return bytes(self.device.read(address, variable.size))


@dataclass(frozen=True)
class Resident:
    """A candidate that is loaded on a device, with its function's handle."""

    candidate: Candidate
    function: Any
    module: Loaded
    lease: Lease


class Residency:
    def __init__(
        self,
        module: Callable[[int], Module],
        on_load: Callable[[Loaded], None],
        on_evict: Callable[[set[str]], None],
    ) -> None:
        """`on_evict` makes the memos of the named kernels give up their leases."""
        self._module = module
        self._on_load, self._on_evict = on_load, on_evict
        self._modules: dict[tuple[Device, int], Loaded] = {}
        self._residents: dict[tuple[Device, str, Target, int], Resident] = {}
        self.lock = Lock()
        self.loads = 0

    def modules(self) -> list[Loaded]:
        return list(self._modules.values())

    def candidates(self) -> set[Candidate]:
        return {resident.candidate for resident in list(self._residents.values())}

    def acquire(self, device: Device, variant: Variant) -> Resident:
        key = device, variant.candidate.kernel, variant.target, variant.ordinal
        if resident := self._residents.get(key):
            return resident
        with self.lock:
            if key not in self._residents:
                module = self._load(device, variant.module)
                lease = module.lease() or Lease()
                module.lease = weakref.ref(lease)
                function = device.function(module.handle, variant.function)
                self._residents[key] = Resident(variant.candidate, function, module, lease)
            return self._residents[key]

    def evict(self, hashes: Iterable[str]) -> int:
        """Drop these candidates on every device, and return how many were dropped."""
        with self.lock:
            dropped = self._drop(set(hashes))
            self._on_evict({candidate.kernel for candidate in dropped})
            idle: dict[Device, dict[int, Loaded]] = {}
            for (device, number), module in self._modules.items():
                if module.lease() is None and not module.in_foreign_graph:
                    idle.setdefault(device, {})[number] = module
            for device, modules in idle.items():
                if device.unload([module.handle for module in modules.values()]):
                    for number in modules:
                        del self._modules[device, number]
            return len(dropped)

    def _drop(self, hashes: set[str]) -> set[Candidate]:
        # This is a separate method so that no local variable of `evict` still holds a lease.
        keys = [
            key
            for key, resident in self._residents.items()
            if resident.candidate.hash in hashes and not resident.module.stateful
        ]
        return {self._residents.pop(key).candidate for key in keys}

    def _load(self, device: Device, number: int) -> Loaded:
        if (device, number) not in self._modules:
            module = self._module(number)
            handle = device.load(module)
            loaded = Loaded(device, handle, len(module.image), module.variables, module.stateful)
            try:
                self._on_load(loaded)
            except Error:
                device.unload([handle])
                raise
            self._modules[device, number] = loaded
            self.loads += 1
        return self._modules[device, number]
