"""Defines `Provider`, through which the stages handle every kind of kernel alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from kbundle.bundle.reader import Bundle
from kbundle.bundle.writer import Contents
from kbundle.compiler.pool import Workers
from kbundle.model.candidates import Candidate, Value, describe_bucket
from kbundle.model.devices import Profile
from kbundle.model.errors import Error, RecordError
from kbundle.model.recipe import ParsedRecipe, Workload
from kbundle.model.records import Record
from kbundle.model.requests import Request
from kbundle.model.rules import Rules
from kbundle.model.targets import Target
from kbundle.model.warning import warning
from kbundle.model.winners import TuningKey
from kbundle.recording.journal import Entries
from kbundle.recording.session import Session
from kbundle.recording.traces import Trace
from kbundle.system.progress import Progress
from kbundle.tuning.records import Result
from kbundle.tuning.usable import Tuning, Verdict

Results = Callable[[], list[Result]]


@dataclass(frozen=True)
class Task:
    """The workers, progress display and targets to compile with."""

    workers: Workers
    progress: Progress
    targets: Sequence[Target] = ()
    """If any are given, a build is for these only."""
    fresh: set[str] = field(default_factory=set)
    """The `code_key`s of what the replay compiled. A build does not count those as cached."""


@dataclass
class Selection:
    """The traces and miss logs that `prune` works from. Each provider takes its own records."""

    traces: dict[Path, Trace] = field(default_factory=dict)
    external: set[Path] = field(default_factory=set)
    """The traces that did not come from the recipe's own replay."""
    requests: list[tuple[str, Request]] = field(default_factory=list)
    """The requests of the miss logs, each paired with its place in its file."""
    notes: set[str] = field(default_factory=set)
    skips_unservable: bool = False

    @contextmanager
    def line(self) -> Iterator[None]:
        """Wrap the work on one line of a miss log, so that an unservable line can be skipped."""
        try:
            yield
        except RecordError as error:
            if not self.skips_unservable:
                fix = f"{error.fix} `--skip-unservable` passes over all such lines."
                raise RecordError(f"{error.cause}\n", fix) from None
            self.notes.add(warning("request-skipped", f"Skipped {error.cause}"))


@dataclass(frozen=True)
class Rejection(Record):
    """A candidate that the compiler rejected, with the compiler's message."""

    kernel: str
    params: Mapping[str, Value]
    hash: str
    target: Target
    message: str

    @classmethod
    def of(cls, candidate: Candidate, target: Target, message: str) -> "Rejection":
        return cls(candidate.kernel, candidate.params, candidate.hash, target, message)


@dataclass(frozen=True)
class BucketName:
    kernel: str
    device: str
    params: Mapping[str, Value]
    bucket: Mapping[str, Value]

    @classmethod
    def of(cls, key: TuningKey, device: Profile) -> "BucketName":
        return cls(key.kernel, device.id, key.params, key.values)

    def __str__(self) -> str:
        return f"{describe_bucket(self.kernel, self.params, self.bucket)} on {self.device}"


@dataclass
class Built:
    """A provider's share of a build. The counts mean the same as in the build's report."""

    contents: Contents
    notes: Collection[str]
    failed: list[Rejection]
    compiled: int
    cached: int
    ready: int = 0
    error: str | None = None


@dataclass(frozen=True)
class Saving:
    """What one JIT would compile at each start of a workload, if there were no bundle."""

    workload: str
    device: str
    jit: str
    compiles: int
    seconds: float
    """The sum of the times that those compiles took on the machine that shipped them."""
    untimed: int
    """How many of them have no time, since another machine made them."""


@dataclass(frozen=True)
class Remaining:
    """Work that production still does for itself."""

    work: str
    """Either "compile" or "trace"."""
    names: list[str]
    key: str | None
    """The key of [capture] that would remove the work, if there is one."""


@dataclass
class Pruned:
    """A provider's share of the shipped bundle."""

    contents: Contents
    notes: list[str]
    untuned: list[BucketName]
    """The buckets that were asked for and have no winner of their own."""
    stale: list[BucketName]
    """The buckets whose shipped winner has changed since it was raced."""
    savings: Sequence[Saving] = ()


class Provider(ABC):
    """Does the work of each stage for one kind of kernel. It reads files only on demand."""

    name: ClassVar[str]
    how_to_launch: ClassVar[str]
    """Advice for a workload that launched nothing. `{bundle}` stands for the bundle's file."""
    is_used = True
    """Whether the recipe uses it. If not, it gets only the stray records that it `owns`."""
    builds_first = False
    """Whether the workloads run on its build. If not, it builds what they asked for, afterwards."""

    def __init__(self, recipe: ParsedRecipe, results: Results, shipped: Bundle | None) -> None:
        """If the `shipped` bundle is given, the provider needs neither sources nor work files."""
        self.recipe, self._results, self.shipped = recipe, results, shipped

    @abstractmethod
    def owns(self, jit: str | None) -> bool:
        """Whether a record with this `jit` tag belongs to this provider."""

    @abstractmethod
    def judge(self, result: Result) -> Verdict:
        """Return a tuning result's winner under the current recipe, or why it cannot be used."""

    @cached_property
    def tuning(self) -> Tuning:
        return Tuning.of((item for item in self._results() if self.owns(item.jit)), self.judge)

    def rules(self) -> Mapping[str, Rules]:
        """Return the rules of the kernels whose candidates are known without running anything."""
        return {}

    def abandoned(self) -> Collection[str]:
        """Return the keys of usable results that the workloads are known to need no longer."""
        return ()

    @abstractmethod
    def build(self, task: Task) -> Built:
        """Compile every candidate that could be launched."""

    def confirm_build(self, task: Task) -> Built | None:
        """Check whether `build` would only repeat the last build, and return None if not.

        Otherwise return what `build` would, without the ready machine code.
        """
        return None

    @abstractmethod
    def require_built(self) -> None:
        """Raise unless all that the workloads need has been built."""

    @property
    @abstractmethod
    def devices(self) -> list[Profile]:
        """The devices that a dry run must cover."""

    @abstractmethod
    def describe(self) -> Any:
        """Return, as JSON, what this provider's code in a workload's processes needs to know."""

    def surrounding(
        self, workload: Workload, session: Session, environment: dict[str, str]
    ) -> AbstractContextManager[dict[str, str]]:
        """Return a context manager that sets up a workload's run, and yields its environment."""
        return nullcontext(environment)

    def trouble(self, scratch: Path) -> str | None:
        """Return what went wrong in a run that exited successfully, or None.

        The text continues a sentence that starts with the workload's name.
        """
        return None

    def review(self, workload: str, entries: Entries) -> None:
        """Raise if a replay met something that cannot be shipped, even if the workload failed."""
        return

    @abstractmethod
    def annotate(self, trace: Trace, entries: Entries) -> Trace:
        """Add to a trace what its choices depended on, so that `prune` can tell if it is stale."""

    def notes(self, entries: Entries, *, is_whole: bool) -> Iterable[str]:
        """Return notes on the workloads' journals. `is_whole` says that every workload ran."""
        return ()

    def remaining(self, entries: Entries) -> Iterable[Remaining]:
        """What the replayed workloads made that the bundle will not hold."""
        return ()

    @abstractmethod
    def admit(self, place: str, request: Request) -> None:
        """Raise if the recipe can never serve this request from a miss log."""

    @abstractmethod
    def prune(self, selection: Selection, task: Task) -> Pruned:
        """Compile just the candidates that are needed. Raise if a trace is stale."""

    def unmet_requirements(self, shipped: Bundle) -> Iterable[str]:
        """Return an error message for each thing that the recipe requires and the bundle lacks.

        These do not depend on what the workloads launch.
        """
        return ()

    def staleness(self, shipped: Bundle, *, insist: bool) -> Iterable[str]:
        """Return the reasons why the bundle may be out of date.

        With `insist`, they are errors and not warnings, and being unable to tell is a reason too.
        """
        return ()

    @staticmethod
    @abstractmethod
    def device_problems(bundle: Bundle, device: Profile) -> Iterable[Error | str]:
        """Return why the bundle's kernels will not run on this GPU.

        An `Error` means that they cannot run, and a string only warns of possible misses.
        """

    @staticmethod
    def lacks(bundle: Bundle) -> Iterable[Error]:
        """Return why the bundle's kernels will not run on this machine, whatever its GPUs."""
        return ()


def unservable(place: str, cause: str) -> RecordError:
    return RecordError(
        f"{place}: today's recipe cannot serve this request: {cause}\n",
        "Extend the recipe and run `kbundle build`, or remove that line.",
    )
