"""Reads and writes `tuning.json`, which has a result for each kernel, device, params and bucket."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from kbundle.model.candidates import Bucket, Candidate, Value, bucket_order, describe_bucket, encode
from kbundle.model.code import Function
from kbundle.model.devices import Profile
from kbundle.model.encoding import parse_record, reading_record, typed
from kbundle.model.errors import Error
from kbundle.model.records import Record, stored
from kbundle.model.tags import NEWEST_VERSION, UNNAMED_JIT, tag_to_json
from kbundle.model.targets import Target
from kbundle.model.winners import Times, TuningKey
from kbundle.system.files import read_text, write_record

FORMAT = "kbundle-tuning"


@dataclass(frozen=True)
class Timing(Record):
    tune: Mapping[str, Value]
    time_us: float
    spread_us: float | None = None
    """Half the interquartile range of the samples."""

    def __post_init__(self) -> None:
        for time in (self.time_us, self.spread_us or 0):
            if not 0 <= time < 1e100:
                raise ValueError(f"{time!r:.60} is not a time")


@dataclass(frozen=True)
class Disqualified(Record):
    tune: Mapping[str, Value]
    reason: str


@dataclass(frozen=True)
class Result(Record):
    """The self-contained record of one race, or of one decision by a JIT."""

    kernel: str
    device: Profile
    target: Target
    params: Mapping[str, Value]
    tune_by: tuple[str, ...]
    bucket: Bucket
    winner: Timing
    runner_up: Timing | None = None
    default: Timing | None = None
    """The timing of the first valid candidate, unless that was disqualified."""
    driver: str | None = None
    compiler: str | None = None
    code: str | None = None
    """A digest of the winner's machine code. None where another tool measured it."""
    space: str | None = None
    """A digest of the candidates that were declared, so that adding one calls for a new race."""
    disqualified: tuple[Disqualified, ...] = ()
    unreached: int = 0
    """The number of valid candidates that the budget left no time for."""
    identity: str | None = field(default=None, metadata=stored(sparse=True))
    """The winner's `Function.identity`, if its machine code alone does not identify it."""
    definitions: str | None = field(default=None, metadata=stored("source", sparse=True))
    """The digest of the definitions that a JIT compiled the winner from."""
    jit: str | None = field(default=None, metadata=stored(sparse=True))
    beaten: str = field(default="", metadata=stored(sparse=True))
    """Short digests of the candidates that lost, separated by spaces. They need not race again."""
    timings: Mapping[str, float] | None = field(default=None, metadata=stored(sparse=True))
    """For a decision, every time that its JIT measured."""

    @property
    def key(self) -> str:
        return result_key(self.tuning_key, self.device)

    @property
    def tuning_key(self) -> TuningKey:
        return TuningKey(self.kernel, self.params, self.tune_by, self.bucket)

    @property
    def times(self) -> Times:
        return self.winner.time_us, self.default.time_us if self.default else None

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.kernel, {**self.params, **self.winner.tune})

    @property
    def subject(self) -> str:
        return describe_bucket(self.kernel, self.params, self.tuning_key.values)

    @property
    def gain(self) -> float | None:
        """How many times faster than the default the winner is."""
        default, winner = self.default, self.winner
        return default.time_us / winner.time_us if default and winner.time_us else None

    def to_json(self) -> Any:
        return Record.to_json(replace(self, jit=None)) | tag_to_json(self.jit, self.target)

    @classmethod
    def from_json(cls, data: Any) -> Self:
        result = super().from_json(data)
        if any(isinstance(v, float) and math.isnan(v) for v in result.tuning_key.bucket):
            raise ValueError(f"a bucket of {result.kernel} is not a number")
        return replace(result, jit=result.jit or UNNAMED_JIT) if result.definitions else result

    def was_won_by(self, function: Function) -> bool:
        """Whether `function` is the code that won. An imported result matches any code."""
        if self.identity:
            return self.identity == function.identity
        return self.code in (None, function.code)


def result_key(key: TuningKey, device: Profile) -> str:
    typed_params = sorted((name, encode(value)) for name, value in key.params.items())
    # Dispatch treats 64 and 64.0 as one bucket, and other tools may rewrite one as the other.
    values = [v if isinstance(v, str) or v % 1 != 0 else int(v) for v in key.bucket]
    return repr((key.kernel, device.name, typed_params, key.tune_by, values))


def read_results(path: Path, *, required: bool = False) -> list[Result]:
    if not required and not path.exists():
        return []
    fix = "After a conflict, restore one side and add the other with `kbundle tune --merge FILE`."
    with reading_record(path, "tuning file", fix):
        document = parse_record(read_text(path), FORMAT, NEWEST_VERSION)
        items = typed(document["results"], list)
    results = {}
    for index, item in enumerate(items):
        with reading_record(f"{path}: results[{index}]", "result", "Correct or remove it."):
            result = Result.from_json(item)
        results[result.key] = result
    return list(results.values())


def update_results(
    path: Path, lock_folder: Path, change: Callable[[list[Result]], Iterable[Result]]
) -> None:
    """Read, change and write the file under a lock. Of two results with one key, the later wins."""
    from filelock import FileLock

    try:
        lock_folder.mkdir(parents=True, exist_ok=True)
        with FileLock(lock_folder / "tuning.lock"):
            results = {result.key: result for result in change(read_results(path))}
            ordered = [result.to_json() for result in sorted(results.values(), key=result_order)]
            write_record(path, FORMAT, NEWEST_VERSION, {"results": ordered})
    except OSError as error:
        cause = f"{path}: cannot lock it in {lock_folder}: {error.strerror}."
        raise Error(cause, "Make that a writable folder, on a file system with locks.") from None


def result_order(result: Result) -> tuple[object, ...]:
    params = sorted((name, encode(value)) for name, value in result.params.items())
    return result.kernel, result.device.name, params, result.tune_by, bucket_order(result.bucket)
