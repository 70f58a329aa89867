"""`tuning.json`: one self-contained result for each kernel, device, `params` and bucket."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from kbundle.model.candidates import (
    Bucket,
    Candidate,
    Value,
    bucket_from_json,
    bucket_order,
    describe,
    encode,
    params_from_json,
)
from kbundle.model.captured import CaptureSettings, Decision, TuningKey
from kbundle.model.code import Function
from kbundle.model.devices import Profile
from kbundle.model.encoding import UNLESS_NONE, parse_record, reading_record, shown, typed
from kbundle.model.errors import Error, RecordError, listing
from kbundle.model.rules import Rules
from kbundle.model.targets import Target
from kbundle.model.winners import Winner
from kbundle.system.files import read_text, write_record

FORMAT = "kbundle-tuning"
VERSION = 2
"""Only captured kernels need it, so a file without them is still written as version 1."""


@dataclass(frozen=True)
class Timing:
    tune: Mapping[str, Value]
    time_us: float
    spread_us: float | None = None
    """Half the interquartile range of the samples."""

    @classmethod
    def from_json(cls, data: Any) -> "Timing":
        spread = None if data["spread_us"] is None else _duration(data["spread_us"])
        return cls(params_from_json(data["tune"]), _duration(data["time_us"]), spread)


def _duration(value: Any) -> float:
    if not 0 <= typed(value, float, int) < 1e100:
        raise ValueError(f"{value!r:.60} is not a time")
    return float(value)


@dataclass(frozen=True)
class Disqualified:
    tune: Mapping[str, Value]
    reason: str


@dataclass(frozen=True)
class Result:
    kernel: str
    device: Profile
    target: Target
    params: Mapping[str, Value]
    tune_by: tuple[str, ...]
    bucket: Bucket
    winner: Timing
    runner_up: Timing | None
    default: Timing | None
    """The first valid candidate, unless it was disqualified."""
    driver: str | None
    compiler: str | None
    code: str | None
    """A digest of the winner's machine code. None where another tool measured it."""
    space: str | None
    """A digest of the candidates that were declared, so that adding one calls for a new race."""
    disqualified: tuple[Disqualified, ...] = ()
    unreached: int = 0
    """Valid candidates that the budget left no time for."""
    identity: str | None = field(default=None, metadata=UNLESS_NONE)
    """The winner's `Function.identity`, where its code does not say everything."""
    source: str | None = field(default=None, metadata=UNLESS_NONE)
    """The digest of a captured kernel's source. None for a declared kernel."""

    @property
    def key(self) -> str:
        return result_key(self.kernel, self.device, self.params, self.tune_by, self.bucket)

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.kernel, {**self.params, **self.winner.tune})

    @property
    def subject(self) -> str:
        bucket = dict(zip(self.tune_by, self.bucket, strict=True))
        return describe_bucket(self.kernel, self.params, bucket)

    @property
    def gain(self) -> float | None:
        """How many times faster than the default the winner is."""
        default, winner = self.default, self.winner
        return default.time_us / winner.time_us if default and winner.time_us else None

    def to_json(self) -> dict[str, Any]:
        written = {name: value for name, value in asdict(self).items() if name in shown(self)}
        return {**written, "target": str(self.target)}

    def decision(self) -> Decision:
        key = TuningKey(self.kernel, self.params, self.tune_by, self.bucket)
        default = self.default.time_us if self.default else None
        return Decision(key, self.device, self.winner.tune, self.winner.time_us, default)

    def was_won_by(self, function: Function) -> bool:
        """False if the winner has changed since. Another tool's result has nothing to tell by."""
        if self.identity:
            return self.identity == function.identity
        return self.code in (None, function.code)

    def stands_for(self, code: str, source: str, compiler: str) -> bool:
        """Whether a captured candidate is the one raced, or differs from it only by its call."""
        return code == self.code or (source, compiler) == (self.source, self.compiler)

    @classmethod
    def from_json(cls, data: Any) -> "Result":
        def text(key: str) -> Any:
            return typed(data[key], str, type(None))

        def timing(key: str) -> Timing | None:
            return None if data[key] is None else Timing.from_json(data[key])

        result = cls(
            kernel=typed(data["kernel"], str),
            device=Profile.from_json(data["device"]),
            target=Target.parse(data["target"]),
            params=params_from_json(data["params"]),
            tune_by=tuple(typed(item, str) for item in typed(data["tune_by"], list)),
            bucket=bucket_from_json(data["bucket"]),
            winner=Timing.from_json(data["winner"]),
            runner_up=timing("runner_up"),
            default=timing("default"),
            driver=text("driver"),
            compiler=text("compiler"),
            code=text("code"),
            space=text("space"),
            disqualified=tuple(
                Disqualified(params_from_json(item["tune"]), typed(item["reason"], str))
                for item in typed(data["disqualified"], list)
            ),
            unreached=typed(data["unreached"], int),
            identity=typed(data.get("identity"), str, type(None)),
            source=typed(data.get("source"), str, type(None)),
        )
        if len(result.bucket) != len(result.tune_by):
            raise ValueError(f"a bucket of {result.kernel} does not match its tune_by")
        if any(isinstance(value, float) and math.isnan(value) for value in result.bucket):
            raise ValueError(f"a bucket of {result.kernel} is not a number")
        return result


def result_key(
    kernel: str,
    device: Profile,
    params: Mapping[str, Value],
    tune_by: Iterable[str],
    bucket: Bucket,
) -> str:
    typed_params = sorted((name, encode(value)) for name, value in params.items())
    # Dispatch takes 64 and 64.0 for one bucket, and other tools respell numbers.
    values = [v if isinstance(v, str) or v % 1 != 0 else int(v) for v in bucket]
    return repr((kernel, device.name, typed_params, tuple(tune_by), values))


def tune_by_of(rules: Rules) -> tuple[str, ...]:
    return tuple(expression.text for expression in rules.tune_by)


def describe_bucket(kernel: str, params: Mapping[str, Value], bucket: Mapping[str, Value]) -> str:
    return f"{kernel}({describe({**params, **bucket})})" if params or bucket else kernel


def read_results(path: Path, *, required: bool = False) -> list[Result]:
    if not required and not path.exists():
        return []
    fix = "After a conflict, restore one side and add the other with `kbundle tune --merge FILE`."
    with reading_record(path, "tuning file", fix):
        document = parse_record(read_text(path), FORMAT, VERSION)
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
    """Read, change and write under a lock. Of two results for one bucket the later stays."""
    from filelock import FileLock

    try:
        lock_folder.mkdir(parents=True, exist_ok=True)
        with FileLock(lock_folder / "tuning.lock"):
            results = {result.key: result for result in change(read_results(path))}
            ordered = [result.to_json() for result in sorted(results.values(), key=_order)]
            version = VERSION if any(result.source for result in results.values()) else 1
            write_record(path, FORMAT, version, {"results": ordered})
    except OSError as error:
        raise Error(f"{path}: cannot lock it in {lock_folder}: {error.strerror}.") from None


def _order(result: Result) -> tuple[object, ...]:
    params = sorted((name, encode(value)) for name, value in result.params.items())
    return result.kernel, result.device.name, params, result.tune_by, bucket_order(result.bucket)


@dataclass
class Tuning:
    """Results, sorted by how today's recipe can use them."""

    winners: dict[str, list[Winner]] = field(default_factory=dict)
    usable: list[Result] = field(default_factory=list)
    rebucketed: list[Result] = field(default_factory=list)
    """Made under another `tune_by`. Their buckets mean something else, so they are not used."""
    gone: list[Result] = field(default_factory=list)
    """Their winner is not in the recipe."""

    @property
    def captured_winners(self) -> list[Decision]:
        return [result.decision() for result in self.usable if result.source]

    @classmethod
    def of(
        cls,
        results: Iterable[Result],
        kernels: Mapping[str, Rules],
        capture: CaptureSettings | None = None,
    ) -> "Tuning":
        tuning = cls()
        for result in sorted(results, key=_order):
            if result.source:
                wanted = capture and not capture.skips(result.kernel)
                (tuning.usable if wanted else tuning.gone).append(result)
                continue
            rules = kernels.get(result.kernel)
            if rules and result.tune_by != tune_by_of(rules):
                tuning.rebucketed.append(result)
                continue
            ordinal = rules.ordinal(result.candidate.params) if rules else None
            if rules is None or ordinal is None or not rules.declares(ordinal, result.target):
                tuning.gone.append(result)
                continue
            times = result.winner.time_us, result.default.time_us if result.default else None
            winner = Winner(result.device, result.target, result.bucket, ordinal, *times)
            tuning.winners.setdefault(result.kernel, []).append(winner)
            tuning.usable.append(result)
        return tuning

    def remarks(self) -> list[str]:
        """A line for each kind of result that cannot be used."""
        kinds = {
            "have a winner that the recipe no longer has, which stops a replay": self.gone,
            "were made under another `tune_by`, and are not used": self.rebucketed,
        }
        return [
            f"Results for {listing(sorted({r.kernel for r in results}))} {what}. "
            "`kbundle tune --clean` drops them."
            for what, results in kinds.items()
            if results
        ]

    def require_present(self, path: Path) -> None:
        if self.gone:
            names = listing(dict.fromkeys(str(result.candidate) for result in self.gone), most=4)
            raise RecordError(
                f"{path} has winners that the recipe no longer has: {names}.\nRun `kbundle tune` "
                "on that GPU to replace them, or `kbundle tune --clean` anywhere to drop them."
            )
