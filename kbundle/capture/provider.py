"""What stands in for Triton's compiler: a recorder during replay, and a server in production."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from kbundle.model.captured import Config, TuningKey
from kbundle.model.code import Module, Variant
from kbundle.model.devices import Profile
from kbundle.model.requests import CapturedRequest
from kbundle.model.specializations import Specialization
from kbundle.runtime.launch.library import Stats
from kbundle.runtime.launch.residency import Residency


@dataclass(frozen=True)
class Code:
    """Machine code that can serve a request."""

    variant: Variant
    specialization: Specialization
    """What it was compiled for, which may assume less than the request allows."""
    metadata: Mapping[str, Any]
    module: Module
    residency: Residency
    on_launch: Callable[[], None] | None = None


@dataclass(frozen=True)
class Obstacle:
    """Why a kernel cannot be captured."""

    kernel: str
    file: str
    line: int
    cause: str
    final: bool = False
    """Whether it stands in the way of so much that a replay need not go on."""


class Compilation(Protocol):
    """One call of Triton's compiler."""

    @property
    def request(self) -> CapturedRequest: ...

    def front_end(self) -> str:
        """A digest of what Triton's front end makes of the live kernel. Raises its errors."""

    def stock(self) -> Any:
        """Let Triton compile it."""


class Race(Protocol):
    """An autotuner's first call with a key. Configs are known by their place in `configs`."""

    @property
    def key(self) -> TuningKey: ...

    @property
    def device(self) -> Profile: ...

    @property
    def configs(self) -> Sequence[Config]:
        """Those that the kernel's own pruning allows."""

    def request(self, config: int) -> CapturedRequest | None:
        """What the call would compile with a config. None if that cannot be captured."""

    def runs(self, config: int) -> bool:
        """Get code for a config as a call would, and tell whether the device can run it."""

    @property
    def stream(self) -> int: ...

    def trial(self, config: int) -> AbstractContextManager[Callable[[], object]]:
        """Gives the launch to time. Around it, the autotuner's hooks prepare and restore."""


class Provider(Protocol):
    def skips(self, kernel: str) -> bool:
        """Whether a kernel is left to Triton."""

    def code(self, compilation: Compilation) -> Code | None:
        """None leaves it to Triton."""

    def cannot_capture(self, obstacle: Obstacle) -> None:
        """Unless this raises, the kernel is left to Triton."""

    def narrow(self, race: Race) -> Sequence[int]:
        """The configs for the autotuner to benchmark. If there is one, it is simply taken."""

    def stats(self) -> Stats: ...


def new_residency(module: Callable[[int], Module]) -> Residency:
    """Captured code has no variables to set, and is never evicted."""
    return Residency(module, lambda _: None, lambda _: None)


def stats_of(residency: Residency, compiles: int, misses: int) -> Stats:
    return Stats(compiles, residency.loads, misses, sum(m.size for m in residency.modules()))
