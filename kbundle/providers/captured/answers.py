"""The seam between kbundle and a JIT's adapter, which brings each compile and each autotuner here.

It has three protocols: `Artifacts` for code, `Tuning` for choices, and `Sizes` for graphs. Together
they are `Answers`, which record in a replay, race under `tune`, and serve in production.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from kbundle.model.builds import Build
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

if TYPE_CHECKING:  # Only a replay needs it.
    from kbundle.providers.captured.size_risks import SeenGraph


class Mode(IntEnum):
    """What becomes of host code in this process."""

    OFF = auto()
    """The recipe ships no host code."""
    WITHHELD = auto()
    """The recipe ships host code, but this process neither runs nor keeps any."""
    LOAD = auto()
    """`get` returns the bundle's host code."""
    RECORD = auto()
    """`put` keeps the host code that a JIT makes, or compares it with the bundle's."""


@dataclass(frozen=True)
class Code:
    """Machine code that can serve a call. Its variant may assume less than the call allows."""

    variant: Variant
    module: Module
    residency: Residency
    choice: Choice | None = None
    """What the adapter gives to `note_use` at each launch, if there are `listeners`."""
    launcher: bytes | None = None
    """The host code that was compiled together with the kernel, if that may be run."""


@dataclass(frozen=True)
class CaptureProblem:
    """Why a kernel cannot be captured."""

    kernel: str
    file: str
    line: int
    cause: str
    final: bool = False
    """Whether to abort the replay."""
    tolerated: bool = False
    """Whether a report only names the kernel, and production leaves it to its JIT with no miss."""


class Compilation(Protocol):
    """One call of a JIT's compiler."""

    @property
    def wanted(self) -> Specialization: ...

    @property
    def device(self) -> Profile: ...

    def front_end(self) -> str:
        """Run the JIT's front end on the live kernel and digest the result. This may raise."""

    def objection(self, found: Variant) -> str | None:
        """Say why the JIT would make other code than `found`, if no key covers the cause."""

    def stock(self) -> Any:
        """Let the JIT compile the kernel."""


class TunedCall(Protocol):
    """A call of an autotuner. Configs are known by their place in `configs`."""

    jit: str
    """The name of the JIT that compiles the configs."""
    device: Profile
    target: Target

    @property
    def key(self) -> TuningKey: ...

    @property
    def configs(self) -> Sequence[Config]:
        """The configs that the kernel's own pruning allows."""

    @property
    def stream(self) -> int: ...

    def wanted(self, config: int) -> Specialization | None:
        """Return what the call would compile with a config, or None if that cannot be captured."""

    def runs(self, config: int) -> bool:
        """Get code for a config as a call would, and tell whether the device can run it."""

    def trial(self, config: int) -> AbstractContextManager[Callable[[], object]]:
        """Give the launch to time. The autotuner's hooks prepare and restore around the block."""


@dataclass(frozen=True)
class Question:
    """A choice that a JIT would make by its own timings."""

    jit: str
    key: TuningKey
    device: Profile
    default: Config
    """The answer until the question is tuned."""
    option: str = ""
    """The option by which the program asked for this. It is empty if the JIT always asks."""


@dataclass(frozen=True)
class PossibleWinners:
    """The configs that could win a race that only production will hold. All of them must ship."""

    configs: Sequence[Any]
    """Their indices in the call's configs, until `among` puts the adapter's own objects there."""
    cover: Callable[[TunedCall], None]
    """Call this with each later call that has the same key, narrowed to these configs."""
    reveal: Callable[[str, int], None]
    """Call this with the kernel and the number of configs, if the program learns which won."""

    def among(self, configs: Sequence[Any]) -> "PossibleWinners":
        return replace(self, configs=[configs[place] for place in self.configs])


class Narrowed(NamedTuple):
    to_benchmark: Sequence[int]
    """The configs for the autotuner to benchmark. If there is one, it is simply taken."""
    possible_winners: PossibleWinners | None = None


class Artifacts(Protocol):
    """Where a JIT gets machine code and host code."""

    @property
    def mode(self) -> Mode: ...

    def skips(self, kernel: str) -> bool:
        """Whether a kernel is left to its JIT."""

    def lacks(self, jit: str, kernel: str, device: Profile) -> bool:
        """Whether the JIT is certain to be left to compile all of a kernel's candidates."""

    def likely_device(self, sm: int) -> Profile | None:
        """Return a card to look up code by until CUDA starts, or None if none is likely here."""

    def can_wait(self, compilation: Compilation) -> bool:
        """Whether to ask for a kernel's `code` only when the program first uses it, if ever."""

    def code(self, compilation: Compilation) -> Code | None:
        """Return the code for a compile, or None to leave the compile to the JIT."""

    def get(self, build: Build) -> Sequence[Build]:
        """Return the shipped builds that have these inputs, and artifacts that may be run here."""

    def put(self, build: Build) -> None:
        """Report host code that the JIT made itself. Call this in every mode, so users learn why.

        `build` needs inputs only under LOAD and RECORD, and artifacts or a cause under RECORD.
        """

    def shipped(self, build: Build) -> Build | None:
        """Return the bundle's copy of a prebuilt file, for any card, without starting CUDA."""

    def took(self, build: Build, what: str) -> None:
        """Report a prebuilt file that the JIT takes from elsewhere. A replay ships it.

        In production it is a miss. `build` has no artifacts if the file is still to be downloaded.
        `what` names the file in messages.
        """

    def cannot_capture(self, jit: str, problem: CaptureProblem) -> None:
        """Report a kernel that cannot be captured. Unless this raises, it is left to the JIT."""


class Tuning(Protocol):
    """Where a JIT gets the choices that it would make by timing."""

    @property
    def decided(self) -> str:
        """A digest of the decisions that will be given. It is empty if there are none."""

    def narrow(self, call: TunedCall) -> Narrowed:
        """Choose the configs to benchmark, at an autotuner's first call with a key."""

    def expect(self, call: TunedCall) -> None:
        """Announce that this call will soon be made, so that its compile can start."""

    def decide(self, question: Question, timed: Decision | None = None) -> Decision | None:
        """Return the decision, or None to have the JIT time it and pass the outcome as `timed`."""


class Sizes(Protocol):
    """Where a JIT that traces graphs reports their sizes, and learns which ones were shipped."""

    def shipped_hints(self, build: Build) -> Sequence[Build]:
        """Return the bundles' records of the sizes that a dynamic graph was optimized for."""

    def keep_hints(self, build: Build) -> None:
        """Offer such a record for a graph that was just compiled. Only a replay keeps it."""

    def made_for_other_sizes(self, kernel: str, sizes: Mapping[str, tuple[int, int]]) -> None:
        """Mark a kernel as an inexact match. `sizes` has each real size and its shipped hint."""

    def saw_graph(self, describe: Callable[[], "SeenGraph | None"]) -> None:
        """Report that a graph was compiled. Only a replay calls `describe`."""


class Answers(Artifacts, Tuning, Sizes, Protocol):
    pass


def choice_of(request: Request, variant: Variant, catalog: Catalog | None) -> Choice:
    """Make the `Choice` for captured code. Its geometry is a dummy, since a JIT sizes launches."""
    family, made = Family(Rules(request.kernel, ()), captured=True), variant.specialization
    asked = request.specialization
    exact = bool(made and asked and (asked.is_traced or made.assumed == asked.assumed))
    return Choice(catalog, family, request, variant, (), Geometry(ONE, ONE), False, exact)


def has_kernels(prebuilt: Build) -> bool:
    """Whether a build holds GPU code, so that a workload which takes it has not run in vain."""
    return any(item.kind in ("cubin", "library") for item in prebuilt.artifacts)


def new_residency(module: Callable[[int], Module]) -> Residency:
    """Make the residency of captured code, which has no variables to set and is never evicted."""
    return Residency(module, lambda _: None, lambda _: None)


def stats_of(residency: Residency, compiles: int, misses: int) -> Stats:
    return Stats(compiles, residency.loads, misses, sum(m.size for m in residency.modules()))
