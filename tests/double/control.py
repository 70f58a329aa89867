"""Sets the double up and reads back what it saw. Every list that it returns is a snapshot."""

import ctypes
import enum
import functools
import itertools
import math
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.double import native
from tests.double.gpus import DRIVER_VERSION, H100, Gpu, describe
from tests.double.native import Log

Dim = tuple[int, int, int]


class Mishap(enum.Enum):
    """How a played kernel can go wrong. Its launch succeeds either way."""

    FAULT = -1
    HANG = -2


FAULT, HANG = Mishap.FAULT, Mishap.HANG


@dataclass(frozen=True)
class Launch:
    """A launch as the caller made it: `cluster` is None unless an attribute gave one."""

    cubin: bytes = field(repr=False)
    library: int = field(repr=False, compare=False)
    function: str
    grid: Dim
    block: Dim
    shared: int
    stream: int
    device: int
    cluster: Dim | None
    cooperative: bool
    dependent: bool
    arguments: list[bytes]
    from_graph: bool

    def integer(self, index: int) -> int:
        """Reads an argument as an address or a signed integer."""
        return int.from_bytes(self.arguments[index], "little", signed=True)


class Copy(NamedTuple):
    """A variable as one library holds it on one device."""

    device: int
    data: bytes


OnLaunch = Callable[[Launch], float | Mishap | None]


class Double:
    """The process's one double. Get it from `attach`."""

    def __init__(self) -> None:
        self._native = native.load()
        self._player = native.Player(self._play)
        self._forget()

    @staticmethod
    @functools.cache
    def attach() -> "Double":
        """Loads the double, where cuda.bindings will find it. It has no GPU until `reset`, except
        in a process started with `environment()`."""
        return Double()

    def reset(self, gpus: Sequence[Gpu] = (H100,), driver_version: int = DRIVER_VERSION) -> None:
        """Returns every thread to the state before cuInit. Old handles and addresses go stale."""
        self._native.double_reset(describe(gpus).encode(), driver_version)
        self._forget()

    def quiet(self, on: bool = True) -> None:
        """Makes launches and cuStreamIsCapturing succeed at once, unchecked and unlogged."""
        self._native.double_set_quiet(on)

    def timing(self, *, tick: float = 0, host_delay: float = 0, fill: float = 0) -> None:
        """Sets the step of events' clock, a launch's cost to the host and a fill's to the GPU.

        All are in microseconds. Work starts once the host has submitted it, so a GPU that has run
        out of work shows the host's delay between its events.
        """
        self._native.double_set_timing(tick, host_delay, fill)

    def fail_next(self, entry_point: str, error_code: int) -> None:
        """Makes the next call of an entry point do nothing but return this error."""
        if not self._native.double_fail_next(entry_point.encode(), int(error_code)):
            raise ValueError(f"the double has no entry point {entry_point}")

    @property
    def on_launch(self) -> OnLaunch | None:
        """Plays each kernel, and returns its duration in microseconds (None: 1), FAULT or HANG."""
        return self._on_launch

    @on_launch.setter
    def on_launch(self, callback: OnLaunch | None) -> None:
        self._on_launch = callback
        self._native.double_set_player(self._player if callback else native.Player())

    @property
    def launches(self) -> list[Launch]:
        """What has been launched. A captured launch appears each time its graph is launched."""
        known = self._launches
        new = map(self._read_launch, self._items(Log.LAUNCHES, len(known)))
        self._launches = [*known, *new]
        return self._launches.copy()

    @property
    def calls(self) -> Counter[str]:
        """Calls of each entry point, failed ones too, by its name without any `_v2`."""
        calls: Counter[str] = Counter()
        count = ctypes.c_size_t()
        for index in itertools.count():
            if not (name := self._native.double_calls(index, count)):
                break
            calls[name.decode()] += count.value
        return +calls

    @property
    def loaded(self) -> list[bytes]:
        """The cubin of each library and module that is loaded now, oldest first."""
        cubins = map(native.Cubin.from_address, self._items(Log.CUBINS))
        return [ctypes.string_at(cubin.bytes, cubin.size) for cubin in cubins]

    @property
    def allocated(self) -> int:
        """Bytes allocated and not yet freed, on all devices. Variables do not count."""
        return self._native.double_allocated()

    @property
    def waits(self) -> list[tuple[int, int]]:
        """For each cuStreamWaitEvent, the waiting stream and the one that recorded the event."""
        waits = map(native.Wait.from_address, self._items(Log.WAITS))
        return [(wait.waiting, wait.recorded) for wait in waits]

    @property
    def violations(self) -> list[str]:
        """Unsafe things that the driver would have let pass, and exceptions from `on_launch`."""
        texts = self._items(Log.VIOLATIONS, self._violations_taken)
        return [ctypes.string_at(text).decode() for text in texts]

    def take_violations(self) -> list[str]:
        """Returns the violations and forgets them, for a test that expects some."""
        violations = self.violations
        self._violations_taken += len(violations)
        return violations

    def read(self, address: int, size: int) -> bytes:
        self._check_range(int(address), size)
        return ctypes.string_at(int(address), size)

    def write(self, address: int, data: bytes) -> None:
        """Takes anything with the buffer protocol, such as a NumPy array."""
        data = memoryview(data).tobytes()
        self._check_range(int(address), len(data))
        ctypes.memmove(int(address), data, len(data))

    def read_global(self, name: str) -> list[Copy]:
        """Every copy of a variable, by device and then in the order the libraries were loaded."""
        copies = sorted(self._variables(name), key=lambda copy: (copy.device, copy.library))
        return [Copy(copy.device, self.read(copy.address, copy.size)) for copy in copies]

    def global_address(self, launch: Launch, name: str) -> int:
        """The address of the copy of a variable that a launch sees."""
        for copy in self._variables(name):
            if (copy.library, copy.device) == (launch.library, launch.device):
                return copy.address
        raise KeyError(f"the library of {launch.function} has no variable {name}")

    def _forget(self) -> None:
        self._on_launch: OnLaunch | None = None
        self._launches: list[Launch] = []
        self._cubins: dict[int, bytes] = {}
        self._violations_taken = 0

    def _items(self, log: Log, start: int = 0) -> Iterator[int]:
        addresses = (self._native.double_item(log, index) for index in itertools.count(start))
        return itertools.takewhile(bool, addresses)

    def _variables(self, name: str) -> list[native.Variable]:
        variables = map(native.Variable.from_address, self._items(Log.VARIABLES))
        return [variable for variable in variables if variable.symbol == name.encode()]

    def _check_range(self, address: int, size: int) -> None:
        if size and not self._native.double_holds(address, size):
            raise ValueError(f"no device allocation holds the {size} bytes at {address:#x}")

    def _read_launch(self, address: int) -> Launch:
        launch = native.Launch.from_address(address)
        cubin, info = launch.cubin.contents, launch.info.contents
        if launch.library not in self._cubins:
            self._cubins[launch.library] = ctypes.string_at(cubin.bytes, cubin.size)
        return Launch(
            cubin=self._cubins[launch.library],
            library=launch.library,
            function=info.symbol.decode(),
            grid=tuple(launch.grid),
            block=tuple(launch.block),
            shared=launch.shared,
            stream=launch.stream,
            device=launch.device,
            cluster=tuple(launch.cluster) if any(launch.cluster) else None,
            cooperative=launch.cooperative,
            dependent=launch.dependent,
            arguments=[
                ctypes.string_at(launch.arguments + parameter.offset, parameter.size)
                for parameter in info.parameters[: info.parameter_count]
            ],
            from_graph=launch.from_graph,
        )

    def _play(self, address: int) -> float:
        try:
            callback = self._on_launch
            return _encode(callback(self._read_launch(address)) if callback else None)
        # ctypes would swallow it, and pytest.fail raises no plain Exception.
        except BaseException:
            self._native.double_violate(f"on_launch raised:\n{traceback.format_exc()}".encode())
            return _encode(None)


def _encode(outcome: float | Mishap | None) -> float:
    if isinstance(outcome, Mishap):
        return outcome.value
    duration = 1.0 if outcome is None else float(outcome)
    if not 0 <= duration < math.inf:
        raise ValueError(f"a kernel cannot take {duration} microseconds")
    return duration
