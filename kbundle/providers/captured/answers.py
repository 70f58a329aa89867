"""The seam between kbundle and a JIT's adapter, which brings each compile and each autotuner here.

`Answers` record in a replay, race under `tune`, and serve in production. An adapter cannot tell.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from kbundle.model.catalog import Catalog, Family
from kbundle.model.code import Module, Variant
from kbundle.model.devices import Profile
from kbundle.model.requests import Request
from kbundle.model.rules import Rules
from kbundle.model.specializations import Specialization
from kbundle.model.targets import Target
from kbundle.model.winners import Config, Decision, TuningKey
from kbundle.runtime.devices.geometry import ONE, Geometry
from kbundle.runtime.dispatch.choice import Choice
from kbundle.runtime.launch.library import Stats
from kbundle.runtime.launch.residency import Residency

HostCodeUse = Literal["none", "runs", "keeps"]
"""Whether it may give some, or wants to be told of what is made."""


@dataclass(frozen=True)
class Code:
    """Machine code that can serve a call. Its variant may assume less than the call allows."""

    variant: Variant
    module: Module
    residency: Residency
    choice: Choice | None = None
    """What the adapter gives to `note_use` at each launch, if there are `listeners`."""
    host: bytes | None = None
    """Its outcome's `host`, if that may be run. Of a shortcut, what `note_shortcut` was given."""


@dataclass(frozen=True)
class Obstacle:
    """Why a kernel cannot be captured."""

    kernel: str
    file: str
    line: int
    cause: str
    final: bool = False
    """Whether it stands in the way of so much that a replay need not go on."""
    tolerated: bool = False
    """Whether a report only names it, and production leaves it to its JIT with no miss."""


class Compilation(Protocol):
    """One call of a JIT's compiler."""

    @property
    def wanted(self) -> Specialization: ...

    @property
    def device(self) -> Profile: ...

    def front_end(self) -> str:
        """A digest of what the JIT's front end makes of the live kernel. Raises its errors."""

    def confirms(self, found: Variant) -> bool:
        """False if something that no key covers would make other code than a bundle's."""

    def stock(self) -> Any:
        """Let the JIT compile it."""


class TunedCall(Protocol):
    """A call of an autotuner. Configs are known by their place in `configs`."""

    jit: str
    """The row that compiles its configs."""
    device: Profile
    target: Target

    @property
    def key(self) -> TuningKey: ...

    @property
    def configs(self) -> Sequence[Config]:
        """Those that the kernel's own pruning allows."""

    @property
    def stream(self) -> int: ...

    def wanted(self, config: int) -> Specialization | None:
        """What the call would compile with a config. None if that cannot be captured."""

    def runs(self, config: int) -> bool:
        """Get code for a config as a call would, and tell whether the device can run it."""

    def trial(self, config: int) -> AbstractContextManager[Callable[[], object]]:
        """Gives the launch to time. Around it, the autotuner's hooks prepare and restore."""


@dataclass(frozen=True)
class Question:
    """A choice that a JIT would make by its own timings."""

    jit: str
    key: TuningKey
    device: Profile
    default: Config
    """What stands until it is tuned."""


class Narrowed(NamedTuple):
    entrants: Sequence[int]
    """The configs for the autotuner to benchmark. If there is one, it is simply taken."""
    rivals: Sequence[int] = ()
    """Where that one stands in for a race: all that could win it in production."""


class Answers(Protocol):
    def skips(self, kernel: str) -> bool:
        """Whether a kernel is left to its JIT."""

    def captures(self, jit: str) -> bool:
        """Whether the kernels of a JIT that traces are any of kbundle's business."""

    def code(self, compilation: Compilation) -> Code | None:
        """None leaves it to the JIT."""

    def can_wait(self, compilation: Compilation) -> bool:
        """Whether to ask for its `code` only when the program first uses it, if it ever does."""

    def shortcut(self, jit: str, kernel: str, key: str) -> Code | None:
        """What tracing would give, by a key that was taken before it."""

    def note_shortcut(
        self, wanted: Specialization, key: str, host: Callable[[], bytes | None]
    ) -> None:
        """Tracing gave this for a key. `host` makes what stands in for tracing, if it can."""

    def cannot_capture(self, jit: str, obstacle: Obstacle) -> None:
        """Unless this raises, the kernel is left to the JIT."""

    def narrow(self, call: TunedCall) -> Narrowed:
        """For an autotuner's first call with a key."""

    def cover(self, call: TunedCall) -> None:
        """For each later call with a key that has `rivals`, which are then its `configs`."""

    def note_dependence(self, kernel: str, rivals: int) -> None:
        """What the program launches later may depend on which of so many rivals won."""

    def lacks(self, jit: str, kernel: str, device: Profile) -> bool:
        """Whether it is sure that the JIT will be left to compile all of a kernel's candidates."""

    def likely_device(self, sm: int) -> Profile | None:
        """A card to look up code by, until CUDA starts. None if this machine should have none."""

    def expect(self, call: TunedCall) -> None:
        """A hint that it will soon be launched."""

    def decided(self, jit: str) -> str:
        """A digest of the decisions that will be given. It is empty if there are none."""

    def decision(self, question: Question) -> Decision | None:
        """None has the JIT time it, and give the outcome to `note_decision`."""

    def note_decision(self, question: Question, decision: Decision) -> None: ...

    def use_of_host_code(self) -> HostCodeUse: ...

    def host_code(self, jit: str, key: str) -> Sequence[bytes]:
        """What may be run for a key on the current device. It is empty without consent."""

    def note_host_code(self, jit: str, name: str, key: str, variant: str, data: bytes) -> None:
        """The JIT has made this, on the current device."""

    def note_tracing(self, jit: str, name: str, key: str | None, cause: str) -> None:
        """The JIT is about to make host code. With no `key`, it can never be shipped."""

    def may_serve(self, prefix: str) -> bool:
        """Whether any kernel whose name starts so could be other than skipped."""

    def stats(self) -> Stats: ...


def choice_of(request: Request, variant: Variant, catalog: Catalog | None) -> Choice:
    """A JIT sizes each launch itself, so the geometry says nothing."""
    family, made = Family(Rules(request.kernel, ()), captured=True), variant.specialization
    asked = request.specialization
    exact = bool(made and asked and made.assumed == asked.assumed)
    return Choice(catalog, family, request, variant, (), Geometry(ONE, ONE), False, exact)


def new_residency(module: Callable[[int], Module]) -> Residency:
    """Captured code has no variables to set, and is never evicted."""
    return Residency(module, lambda _: None, lambda _: None)


def stats_of(residency: Residency, compiles: int, misses: int) -> Stats:
    return Stats(compiles, residency.loads, misses, sum(m.size for m in residency.modules()))
