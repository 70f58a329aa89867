"""Implements dry runs, with a device that accepts launches and runs nothing."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from kbundle.model.cards import attributes_of
from kbundle.model.code import Function
from kbundle.model.devices import Profile, find_device
from kbundle.model.errors import DryRunError, UsageError
from kbundle.runtime.devices.current import require_reachable, substituting
from kbundle.runtime.devices.device import (
    SUCCESS,
    ArgumentProblem,
    Binding,
    Device,
    Node,
)
from kbundle.runtime.devices.tensor_maps import SIZE, TensorMap

PLACEHOLDER_BASE = 0x7E00_0000_0000
tensor_addresses = [range(0)]
"""The range of addresses at which a "cuda" tensor of torch counts as a placeholder.

It is empty, unless torch runs over the stand-in libraries.
"""
_REAL_MEMORY = ArgumentProblem(
    "is real device memory, which a dry run would leave unwritten",
    "Use kbundle.empty or meta tensors when kbundle.is_dry_run(), or run "
    "`kbundle replay --on-device`.",
    DryRunError,
)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def possible_addresses(function: Function, values: Any) -> Iterator[tuple[int, bool]]:
    """Yield each word of a launch's arguments that may be an address, and whether it is const.

    An address may be passed as an integer or inside a struct, so every 64-bit word that is not zero
    counts. `values` has a pointer to each argument.
    """
    for parameter, value in zip(function.parameters, values, strict=False):
        if count := parameter.size // 8:
            for word in (ctypes.c_uint64 * count).from_address(value):
                if word:
                    yield word, parameter.const


class _NoMemory:
    borrow = give_back = keep_for_graph = trim = _nothing

    def allocate(self, size: int) -> tuple[int, object]:
        return PLACEHOLDER_BASE, None


class DryDevice(Device):
    ordinal, is_alone = None, True
    memory = _NoMemory()
    wait = write = synchronize = load = permit = make_current = recover = _nothing
    stream_capture_probe = prefer_shared = set_printf_buffer = _nothing

    def __init__(self, profile: Profile, *, zeros: bool = False) -> None:
        self.profile = profile
        self._zeros = zeros
        self.on_pointer: Callable[[int, bool], None] | None = None
        """Called with each possible address that a launch is given, and whether it is const."""

    def array_problem(self, home: int | None, *, launching: bool) -> ArgumentProblem | None:
        return None if home is None else _REAL_MEMORY

    def locate(self, address: int) -> int:
        return 0

    def reach(self, address: int) -> int:
        return address

    def module_handle(self, module: Any) -> int:
        return 0

    def read(self, address: int, size: int) -> Any:
        if not self._zeros:
            raise DryRunError(
                "A dry run has no results to read back, and a branch on made-up data would "
                "record the wrong kernels.",
                'Skip the read when kbundle.is_dry_run(), or set readback = "zeros" on the '
                "workload if no launch depends on it.",
            )
        import numpy

        return numpy.zeros(size, numpy.uint8)

    def in_stream_capture(self, stream: int) -> bool:
        return False

    def unload(self, modules: Sequence[Any]) -> bool:
        return True

    def variable(self, module: Any, symbol: str) -> int:
        return PLACEHOLDER_BASE

    def function(self, module: Any, function: Function) -> Function:
        return function

    def encode(self, described: TensorMap) -> bytes:
        return described.address.to_bytes(SIZE, "little")

    def attribute(self, name: str) -> int:
        return attributes_of(self.profile)[name]

    def bind(self, node: Node, stream: int) -> Binding:
        return Binding(partial(self._drop, node), lambda _: None, lambda _: None)

    def graph(self, nodes: Sequence[Node]) -> "_DryGraph":
        return _DryGraph(self, nodes)

    def _drop(self, node: Node) -> tuple[int]:
        require_reachable(self)
        if self.on_pointer:
            values = ctypes.cast(node.parameters, ctypes.POINTER(ctypes.c_void_p))
            for address, const in possible_addresses(node.function, values):
                self.on_pointer(address, const)
        return SUCCESS


@dataclass(frozen=True)
class _DryGraph:
    device: DryDevice
    nodes: Sequence[Node]
    update = _nothing

    def launch(self, stream: int) -> None:
        for node in self.nodes:
            self.device._drop(node)


_device_for = cache(DryDevice)


@contextmanager
def dry_run(device: str) -> Iterator[None]:
    """Within this block, check launches as `device` would, but do not run them.

    `device` is a card ("h100") or a target ("sm_90"). No GPU or driver is needed. On every thread,
    launches are resolved, checked against that device, recorded and dropped. `empty` and
    `to_device` return placeholders. Reading one back, or passing real device memory, raises
    `DryRunError`.

    Under `kbundle replay`, the device being replayed overrides `device`, so a test suite that opens
    its own dry runs still covers every device.
    """
    try:
        profile = find_device(device)
    except ValueError as error:
        fix = 'Name a card such as "h100", or a target such as "sm_90".'
        raise UsageError(f"dry_run: {error}", fix) from None
    with substituting(_device_for(profile)):
        yield
