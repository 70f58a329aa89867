"""Runs candidates on a call's real arguments, and leaves no trace of it in them."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kbundle.model.dtypes import DTYPES
from kbundle.runtime.arguments.arrays import Array
from kbundle.runtime.arguments.calls import Call, number
from kbundle.runtime.devices.driver import Event, Gpu
from kbundle.runtime.dispatch.choice import Choice
from kbundle.runtime.launch.residency import Loaded


@dataclass(frozen=True, eq=False)
class Region:
    """Memory that a candidate may write, with a copy of what it held."""

    name: str
    array: Array
    backup: int
    owner: object
    const: bool
    """The kernel cannot write it, though the rest of its operation might."""


class Timer:
    def __init__(self, gpu: Gpu, stream: int, flushes: int) -> None:
        self._gpu, self._stream, self._flushes = gpu, stream, flushes
        self._start, self._stop = Event(gpu), Event(gpu)
        # Twice the cache's size, since its replacement policy is not strictly by age.
        self._flush_size = 2 * gpu.l2_size
        self._flush = gpu.allocate(self._flush_size)
        self._regions: dict[object, Region] = {}
        self.microseconds = 0.0
        """All that has been timed."""

    def protect_arguments(self, call: Call, choice: Choice, *, all_arrays: bool) -> list[Region]:
        parameters = [p for p in choice.variant.function.parameters if p.takes_argument]
        regions = []
        for index, value in enumerate(call.args):
            name = call.rules.args[index] if call.rules.args else f"argument {index}"
            parameter = parameters[index] if index < len(parameters) else None
            writable = parameter and parameter.kind == "pointer" and not parameter.const
            if isinstance(value, Array) and (writable or all_arrays):
                untyped = value.dtype is None and parameter and parameter.dtype
                array = self._typed(*value.extent(), untyped) if untyped else value
                regions += self._protect(name, array, const=bool(parameter and parameter.const))
            elif parameter and writable and isinstance(address := number(value), int) and address:
                size = self._gpu.allocation_end(address) - address
                regions += self._protect(name, self._typed(address, size, parameter.dtype))
        return regions

    def protect_variables(self, module: Loaded) -> list[Region]:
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
        """One run from the original contents and a cold L2 cache, in microseconds."""
        self.restore()
        # The flush also keeps the GPU busy while the host submits, which hides that from the clock.
        for _ in range(self._flushes):
            self._gpu.clear(self._flush[0], self._flush_size, self._stream)
        self._start.record(self._stream)
        run()
        self._stop.record(self._stream)
        elapsed = self._stop.microseconds_since(self._start)
        self.microseconds += elapsed
        return elapsed

    def _protect(self, name: str, array: Array, *, const: bool = False) -> list[Region]:
        start, size = array.extent()
        if size and (key := (name, start, size)) not in self._regions:
            backup, owner = self._gpu.allocate(size)
            self._gpu.copy(backup, start, size, self._stream)
            self._regions[key] = Region(name, array, backup, owner, const)
        return [self._regions[key]] if size else []

    def _typed(self, address: int, size: int, dtype: str | None) -> Array:
        itemsize = DTYPES[dtype].size if dtype else 1
        return Array(address, dtype, itemsize, (size // itemsize,), None, self._gpu.ordinal, None)


class Watchdog:
    """Calls for help from another thread when a run does not come back: it cannot be cancelled."""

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
