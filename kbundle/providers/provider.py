"""What the stages ask of each kind of kernel. They know no kind by name."""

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
    """How to compile."""

    workers: Workers
    progress: Progress
    targets: Sequence[Target] = ()
    """If any are given, a build is for these only."""
    fresh: set[str] = field(default_factory=set)
    """By `code_key`, what a replay has compiled meanwhile. A build does not count it as cached."""


@dataclass
class Selection:
    """What `prune` has to go by. Each provider takes what is its own."""

    traces: dict[Path, Trace] = field(default_factory=dict)
    brought: set[Path] = field(default_factory=set)
    """The traces that came from elsewhere than the recipe's own replay."""
    requests: list[tuple[str, Request]] = field(default_factory=list)
    """The miss logs' lines, each after its place."""
    notes: set[str] = field(default_factory=set)
    skips_unservable: bool = False

    @contextmanager
    def line(self) -> Iterator[None]:
        """Around the work on one line of a miss log, which may be skipped if it is of no use."""
        try:
            yield
        except RecordError as error:
            if not self.skips_unservable:
                fix = f"{error.fix} `--skip-unservable` passes over all such lines."
                raise RecordError(f"{error.cause}\n", fix) from None
            self.notes.add(f"Skipped {error.cause}")


@dataclass(frozen=True)
class Rejection(Record):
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
    """A provider's share of a build. Counts are as in the report."""

    contents: Contents
    notes: Collection[str]
    failed: list[Rejection]
    compiled: int
    cached: int
    ready: int = 0
    error: str | None = None


@dataclass
class Pruned:
    """A provider's share of the shipped bundle."""

    contents: Contents
    notes: list[str]
    untuned: list[BucketName]
    """The buckets that were asked for and have no winner of their own."""
    stale: list[BucketName]
    """The shipped winners whose machine code is not what was raced."""


class Provider(ABC):
    """It reads no file until it is asked something that needs one."""

    name: ClassVar[str]
    how_to_launch: ClassVar[str]
    """What a workload that launched nothing has to do. `{bundle}` is the bundle's file."""
    is_used = True
    """If not, it is asked only of stray results and requests that it `owns`."""
    builds_first = False
    """Whether the workloads run on its build. If not, it learns from them what to build."""

    def __init__(self, recipe: ParsedRecipe, results: Results, shipped: Bundle | None) -> None:
        """Given the `shipped` bundle, it needs neither sources nor work files."""
        self.recipe, self._results, self.shipped = recipe, results, shipped

    @abstractmethod
    def owns(self, jit: str | None) -> bool:
        """Whether a record with this tag is its own."""

    @abstractmethod
    def judge(self, result: Result) -> Verdict:
        """What today's recipe makes of one of its results."""

    @cached_property
    def tuning(self) -> Tuning:
        return Tuning.of((item for item in self._results() if self.owns(item.jit)), self.judge)

    def rules(self) -> Mapping[str, Rules]:
        """Those of its kernels whose candidates are known without running anything."""
        return {}

    def abandoned(self) -> Collection[str]:
        """The keys of usable results that the workloads are known to want no more."""
        return ()

    @abstractmethod
    def build(self, task: Task) -> Built:
        """Compile all that could be launched."""

    def confirm_build(self, task: Task) -> Built | None:
        """If `build` would only repeat the last one, its result less the ready machine code."""
        return None

    @abstractmethod
    def require_built(self) -> None:
        """Raise unless the workloads can be run."""

    @property
    @abstractmethod
    def devices(self) -> list[Profile]:
        """Those that a dry run must cover."""

    @abstractmethod
    def describe(self) -> Any:
        """What its part in a workload's processes must know, as JSON."""

    def surrounding(
        self, workload: Workload, session: Session, environment: dict[str, str]
    ) -> AbstractContextManager[dict[str, str]]:
        """Gives the environment to run a workload in."""
        return nullcontext(environment)

    def trouble(self, scratch: Path) -> str | None:
        """What was wrong with a run that ended well, to follow the workload's name."""
        return None

    def review(self, workload: str, entries: Entries) -> None:
        """Raise if a replay, however it ended, met what cannot be shipped."""
        return

    @abstractmethod
    def annotate(self, trace: Trace, entries: Entries) -> Trace:
        """Add what its uses rested on, by which `prune` tells whether the trace is stale."""

    def notes(self, entries: Entries, *, is_whole: bool) -> Iterable[str]:
        """On what workloads journalled. `is_whole` says that those were all of the recipe's."""
        return ()

    @abstractmethod
    def admit(self, place: str, request: Request) -> None:
        """Raise if a line of a miss log can be of no use."""

    @abstractmethod
    def prune(self, selection: Selection, task: Task) -> Pruned:
        """Make just the candidates that are needed. Raises for a stale trace."""

    def shortcomings(self, shipped: Bundle) -> Iterable[str]:
        """What the recipe asks of the shipped bundle in vain, whatever the workloads launch."""
        return ()

    def doubts(self, shipped: Bundle, *, insist: bool) -> Iterable[str]:
        """Why the bundle may be out of date. With `insist`, not knowing is a reason too."""
        return ()

    @staticmethod
    @abstractmethod
    def misfits(bundle: Bundle, device: Profile) -> Iterable[Error | str]:
        """Why its kernels will not run on a GPU of this machine. Mere text warns of misses."""

    @staticmethod
    def lacks(bundle: Bundle) -> Iterable[Error]:
        """Why they will not run on this machine, whatever its GPUs."""
        return ()


def unservable(place: str, cause: str) -> RecordError:
    return RecordError(
        f"{place}: today's recipe cannot serve this request: {cause}\n",
        "Extend the recipe and run `kbundle build`, or remove that line.",
    )
