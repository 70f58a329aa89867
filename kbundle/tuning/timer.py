"""Times candidates on a call's real arguments, and restores the memory that they write."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kbundle.model.code import Parameter
from kbundle.model.dtypes import DTYPES
from kbundle.runtime.arguments.arrays import Array
from kbundle.runtime.arguments.calls import Call, number, unboxed
from kbundle.runtime.devices.driver import Event, Gpu
from kbundle.runtime.dispatch.choice import Choice
from kbundle.runtime.launch.residency import Loaded

_LEAST_HEAD_START, _MOST_HEAD_START = 100.0, 6400.0
"""In microseconds."""


@dataclass(frozen=True, eq=False)
class Region:
    """Memory that a candidate may write, with a copy of what it held."""

    name: str
    array: Array
    backup: int
    owner: object
    const: bool
    """Whether the kernel takes it as const. The rest of its operation might still write it."""


class Timer:
    """Times the GPU's work alone, by giving the host a head start in which to queue all of it.

    The head start is a pause of known length on the stream. A gate that the host opens would not
    do: a run that waits for the GPU would never get to open it.
    """

    def __init__(self, gpu: Gpu, stream: int) -> None:
        self._gpu, self._stream = gpu, stream
        self._start, self._stop = Event(gpu.context), Event(gpu.context)
        self._head_start = _LEAST_HEAD_START
        self._late = False
        self.host_bound: set[object] = set()
        """The measures whose times include the host's, since no head start was long enough."""
        # Twice the cache's size, since its replacement policy is not strictly by age.
        self._flush_size = 2 * gpu.l2_size
        self._flush = gpu.memory.allocate(self._flush_size)
        self._regions: dict[object, Region] = {}
        self.microseconds = 0.0
        """The total of all the runs that have been timed."""

    def protect_arguments(self, call: Call, choice: Choice, *, all_arrays: bool) -> list[Region]:
        """Back up the arguments that a candidate may write, so that `restore` resets them."""
        parameters = [p for p in choice.variant.function.parameters if p.takes_argument]
        regions = []
        for index, value in enumerate(call.args):
            name = call.rules.args[index] if call.rules.args else f"argument {index}"
            parameter = parameters[index] if index < len(parameters) else None
            writable = parameter and parameter.may_be_address and not parameter.const
            if isinstance(value, Array) and (writable or all_arrays):
                untyped = value.dtype is None and parameter and parameter.dtype
                array = self._typed(*value.extent(), untyped) if untyped else value
                regions += self._protect(name, array, const=bool(parameter and parameter.const))
            elif parameter and writable and (address := _address(parameter, value)):
                size = self._gpu.memory.end_of_allocation(address) - address
                regions += self._protect(name, self._typed(address, size, parameter.dtype))
        return regions

    def protect_variables(self, module: Loaded) -> list[Region]:
        """Back up the `__device__` variables that a module writes."""
        regions = []
        for variable in module.variables:
            if variable.written:
                address = self._gpu.variable(module.handle, variable.symbol)
                array = self._typed(address, variable.size, variable.dtype)
                regions += self._protect(f"variable {variable.name}", array)
        return regions

    def release(self, region: Region) -> None:
        self._regions = {key: kept for key, kept in self._regions.items() if kept is not region}

    def restore(self) -> None:
        for region in self._regions.values():
            start, size = region.array.extent()
            self._gpu.copy(start, region.backup, size, self._stream)

    def time(self, run: Callable[[], object]) -> float:
        """Time one run, in microseconds, from the original contents and a cold L2 cache."""
        self.restore()
        self._gpu.pause(self._stream, round(self._head_start))
        self._gpu.clear(self._flush[0], self._flush_size, self._stream)
        self._start.record(self._stream)
        run()
        self._stop.record(self._stream)
        self._late = self._start.reached()
        elapsed = self._stop.microseconds_since(self._start)
        self.microseconds += elapsed
        return elapsed

    def without_host(self, measure: Callable[[], float]) -> float:
        """Return a time from `measure`, which calls `time`, that excludes the host's delay.

        The head start grows until the host has queued the whole run before the GPU begins it.
        """
        elapsed, usual = measure(), self._head_start
        while self._late and measure not in self.host_bound:
            if self._head_start < _MOST_HEAD_START:
                self._head_start = min(4 * self._head_start, _MOST_HEAD_START)
                elapsed = measure()
            else:
                self.host_bound.add(measure)
                self._head_start = usual
        # The head start shrinks again, so that one stall of the host does not slow the rest of the
        # race.
        self._head_start = max(0.98 * self._head_start, _LEAST_HEAD_START)
        return elapsed

    def _protect(self, name: str, array: Array, *, const: bool = False) -> list[Region]:
        start, size = array.extent()
        if size and (key := (name, start, size)) not in self._regions:
            backup, owner = self._gpu.memory.allocate(size)
            self._gpu.copy(backup, start, size, self._stream)
            self._regions[key] = Region(name, array, backup, owner, const)
        return [self._regions[key]] if size else []

    def _typed(self, address: int, size: int, dtype: str | None) -> Array:
        itemsize = DTYPES[dtype].size if dtype else 1
        return Array(address, dtype, itemsize, (size // itemsize,), None, self._gpu.ordinal, None)


class Watchdog:
    """Reports from another thread that a run has hung, since a kernel cannot be cancelled."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._watched: tuple[float, Callable[[], None]] | None = None
        self._done = threading.Event()

    def __enter__(self) -> "Watchdog":
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()

    @contextmanager
    def watching(self, on_hang: Callable[[], None]) -> Iterator[None]:
        self._watched = time.monotonic() + self._patience, on_hang
        try:
            yield
        finally:
            self._watched = None

    def _watch(self) -> None:
        while not self._done.wait(self._patience / 10):
            if (watched := self._watched) and time.monotonic() > watched[0]:
                watched[1]()
                return


def _address(parameter: Parameter, value: object) -> int | None:
    """Return the raw address that an argument holds, or None.

    For an untyped parameter a plain integer may be a count, so only pointer types are accepted.
    """
    if parameter.kind == "untyped" and type(value).__name__ not in ("c_void_p", "CUdeviceptr"):
        return None
    address = number(unboxed(value))
    return address if isinstance(address, int) else None
