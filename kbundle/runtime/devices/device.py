"""What the runtime needs of a device. A GPU is one; a dry run is another."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from kbundle.model.code import Dim3, Function, Module
from kbundle.model.devices import Profile
from kbundle.model.errors import ArgumentError, DryRunError
from kbundle.runtime.devices.geometry import Geometry
from kbundle.runtime.devices.tensor_maps import TensorMap

Submit = Callable[[], tuple[int]]
"""Starts one launch and returns the driver's status, which is falsy on success."""

SUCCESS = (0,)


def submit_nothing() -> tuple[int]:
    return SUCCESS


@dataclass(frozen=True)
class Objection:
    """Why an argument cannot be used. The error is raised where its name is known."""

    cause: str
    """Completes the sentence "argument x ..."."""
    error: type[ArgumentError | DryRunError] = ArgumentError


@dataclass(frozen=True)
class Node:
    """A launch, in the device's own terms."""

    function: Any
    geometry: Geometry
    parameters: int
    """The address of an array of pointers, one to each parameter's value."""


class Probe(NamedTuple):
    """Tells whether a launch would now go into someone else's graph."""

    ask: Callable[[], object]
    in_stream_capture: object
    """Its truth is the latest answer."""


class Binding(NamedTuple):
    """A node, ready to be launched on one stream."""

    submit: Submit
    set_grid: Callable[[Dim3], object]
    resize: Callable[[Geometry], object]
    """Gives it another grid, block and shared memory size. The rest must be as it was."""


class DeviceGraph(Protocol):
    """An instantiated graph."""

    def update(self, index: int) -> None:
        """Read one node's parameters again."""

    def launch(self, stream: int) -> None: ...


class Block(Protocol):
    """Memory that earlier work may still be using."""

    @property
    def address(self) -> int: ...

    def settle(self) -> None:
        """Wait for that work."""


class Memory(Protocol):
    def allocate(self, size: int) -> tuple[int, object]:
        """A 256-aligned address, and an owner whose death frees it."""

    def borrow(self, size: int, stream: int) -> Block | None:
        """A block for later work on `stream`, which its death frees. None if it cannot be so."""

    def give_back(self, block: Block, stream: int) -> None:
        """Keep it for the next borrower. All work that uses it must be on `stream` by now."""

    def keep_for_graph(self, stream: int, addresses: Iterable[int]) -> None:
        """Keep any of kbundle's allocations there alive for the graph that `stream` goes into."""

    def trim(self) -> None:
        """Free what waits to be borrowed, and what was kept for graphs that have gone."""


class Device(Protocol):
    memory: Memory
    profile: Profile
    ordinal: int | None
    """None in a dry run."""
    is_alone: bool
    """Whether the process can have no memory on another GPU."""

    def objection(self, home: int | None, *, launching: bool) -> Objection | None:
        """Why a call here cannot take an array on GPU `home`, or a placeholder if that is None."""

    def locate(self, address: int) -> int:
        """The number of the GPU that owns another library's memory."""

    def reach(self, address: int) -> int | None:
        """Where a kernel here finds that memory. None if it cannot."""

    def wait(self, stream: int, producer: int) -> None:
        """Hold `stream` back until what is now queued on `producer` is done."""

    def read(self, address: int, size: int) -> Any:
        """A buffer with a copy of device memory, taken once all submitted work is done."""

    def write(self, address: int, data: Any) -> None: ...

    def synchronize(self) -> None: ...

    def in_stream_capture(self, stream: int) -> bool: ...

    def load(self, module: Module) -> Any: ...

    def unload(self, modules: Sequence[Any]) -> bool:
        """Wait for work in flight, then unload. False, with nothing done, during a capture."""

    def module_handle(self, module: Any) -> int:
        """The `CUmodule` of what `load` gave, in this device's context."""

    def variable(self, module: Any, symbol: str) -> int: ...

    def function(self, module: Any, function: Function) -> Any:
        """A function that is loaded in full, so that its first launch does not stall."""

    def permit(self, handle: Any, function: Function, geometry: Geometry) -> None:
        """Opt in to whatever `geometry` needs beyond the defaults."""

    def prefer_shared(self, handle: Any) -> None:
        """Give a function shared memory sooner than L1 cache."""

    def set_printf_buffer(self, size: int) -> None: ...

    def encode(self, described: TensorMap) -> bytes: ...

    def make_current(self) -> None: ...

    def attribute(self, name: str) -> int:
        """The value of `CU_DEVICE_ATTRIBUTE_` and this name."""

    def bind(self, node: Node, stream: int) -> Binding: ...

    def stream_capture_probe(self, stream: int) -> Probe | None:
        """`in_stream_capture`, at the cost of the bare call. None if the stream never can be."""

    def recover(self, submit: Submit, what: object) -> None:
        """After a failed `submit`, try again in this device's context, or raise."""

    def graph(self, nodes: Sequence[Node]) -> DeviceGraph: ...
