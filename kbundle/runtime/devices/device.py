"""Defines what the runtime needs of a device. Real GPUs and the dry device implement it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from kbundle.model.code import Dim3, Function, Module
from kbundle.model.devices import Profile
from kbundle.model.errors import ArgumentError, DryRunError
from kbundle.runtime.devices.geometry import Geometry
from kbundle.runtime.devices.tensor_maps import TensorMap

Submit = Callable[[], tuple[int]]
"""A function that starts one launch and returns `(status,)`. A status of 0 means success."""

SUCCESS = (0,)


def submit_nothing() -> tuple[int]:
    return SUCCESS


@dataclass(frozen=True)
class ArgumentProblem:
    """Why an argument cannot be used. Code that knows the argument's name raises the error."""

    cause: str
    """Completes the sentence "argument x ...", with no full stop."""
    fix: str
    error: type[ArgumentError | DryRunError] = ArgumentError


@dataclass(frozen=True)
class Node:
    """A launch as a device takes it: a function's handle, a geometry and packed parameters."""

    function: Any
    geometry: Geometry
    parameters: int
    """The address of an array of pointers, one to each parameter's value."""


class Probe(NamedTuple):
    """Tells cheaply whether a stream is being captured into another library's graph."""

    ask: Callable[[], object]
    in_stream_capture: object
    """An object that is truthy if the latest `ask` found a capture."""


class Binding(NamedTuple):
    """A node, ready to be launched on one stream."""

    submit: Submit
    set_grid: Callable[[Dim3], object]
    resize: Callable[[Geometry], object]
    """Sets a new grid, block and shared memory size. The rest of the geometry must not change."""


class DeviceGraph(Protocol):
    """An instantiated graph."""

    def update(self, index: int) -> None:
        """Read the parameters of node `index` again."""

    def launch(self, stream: int) -> None: ...


class Block(Protocol):
    """Pooled memory, which earlier work on a stream may still be using."""

    @property
    def address(self) -> int: ...

    def synchronize(self) -> None:
        """Wait until the work that last used this block is done."""


class Memory(Protocol):
    def allocate(self, size: int) -> tuple[int, object]:
        """Return a 256-aligned address, and an owner that frees the memory when it is collected."""

    def borrow(self, size: int, stream: int) -> Block | None:
        """Return a pooled block for work on `stream`, or None if the pool cannot be used now.

        A block that is not given back is freed when it is collected.
        """

    def give_back(self, block: Block, stream: int) -> None:
        """Return a block to the pool. All work that uses it must be queued on `stream` by now."""

    def keep_for_graph(self, stream: int, addresses: Iterable[int]) -> None:
        """Keep kbundle's allocations at `addresses` alive for the graph that captures `stream`."""

    def trim(self) -> None:
        """Free the pool's idle blocks, and the memory that was kept for destroyed graphs."""


class Device(Protocol):
    memory: Memory
    profile: Profile
    ordinal: int | None
    """The GPU's number, or None for a dry device."""
    is_alone: bool
    """Whether this is the process's only GPU, so that no memory can be on another."""

    def array_problem(self, home: int | None, *, launching: bool) -> ArgumentProblem | None:
        """Return why a call cannot take an array that is on GPU `home`, or None if it can.

        `home` is None for a placeholder.
        """

    def locate(self, address: int) -> int:
        """Return the number of the GPU that holds an address from another library."""

    def reach(self, address: int) -> int | None:
        """Return the pointer by which a kernel on this device reads `address`, if there is one."""

    def wait(self, stream: int, producer: int) -> None:
        """Hold `stream` back until what is now queued on `producer` is done."""

    def read(self, address: int, size: int) -> Any:
        """Wait for all submitted work, and return a buffer with a copy of device memory."""

    def write(self, address: int, data: Any) -> None: ...

    def synchronize(self) -> None: ...

    def in_stream_capture(self, stream: int) -> bool: ...

    def load(self, module: Module) -> Any: ...

    def unload(self, modules: Sequence[Any]) -> bool:
        """Wait for work in flight, then unload. During a stream capture, only return False."""

    def module_handle(self, module: Any) -> int:
        """Return the `CUmodule`, in this device's context, of a module that `load` returned."""

    def variable(self, module: Any, symbol: str) -> int: ...

    def function(self, module: Any, function: Function) -> Any:
        """Return a function's handle, fully loaded so that its first launch does not stall."""

    def permit(self, handle: Any, function: Function, geometry: Geometry) -> None:
        """Opt in to the shared memory or cluster size that `geometry` needs above the default."""

    def prefer_shared(self, handle: Any) -> None:
        """Set a function's cache configuration to prefer shared memory over L1 cache."""

    def set_printf_buffer(self, size: int) -> None: ...

    def encode(self, described: TensorMap) -> bytes: ...

    def make_current(self) -> None: ...

    def attribute(self, name: str) -> int:
        """Return the device's attribute `CU_DEVICE_ATTRIBUTE_<name>`."""

    def bind(self, node: Node, stream: int) -> Binding: ...

    def stream_capture_probe(self, stream: int) -> Probe | None:
        """Return a cheap form of `in_stream_capture`, or None if `stream` cannot be captured."""

    def recover(self, submit: Submit, what: object) -> None:
        """Retry a failed `submit` in this device's context, and raise if it fails again."""

    def graph(self, nodes: Sequence[Node]) -> DeviceGraph: ...
