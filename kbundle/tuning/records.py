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
    bucket_order,
    describe_bucket,
    encode,
    params_from_json,
)
from kbundle.model.code import Function
from kbundle.model.devices import Profile
from kbundle.model.encoding import UNLESS_NONE, parse_record, reading_record, shown, typed
from kbundle.model.errors import Error
from kbundle.model.tags import NEWEST_VERSION, format_version, tag_from_json, tag_to_json
from kbundle.model.targets import Target
from kbundle.model.winners import Times, TuningKey
from kbundle.system.files import read_text, write_record

FORMAT = "kbundle-tuning"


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
    """The digest of the definitions that a JIT compiled the winner from."""
    jit: str | None = field(default=None, metadata=UNLESS_NONE)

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

    def to_json(self) -> dict[str, Any]:
        written = {name: value for name, value in asdict(self).items() if name in shown(self)}
        written.pop("jit", None)
        return {**written, "target": str(self.target), **tag_to_json(self.jit, self.target)}

    def was_won_by(self, function: Function) -> bool:
        """False if the winner has changed since. Another tool's result has nothing to tell by."""
        if self.identity:
            return self.identity == function.identity
        return self.code in (None, function.code)

    @classmethod
    def from_json(cls, data: Any) -> "Result":
        def text(key: str) -> Any:
            return typed(data[key], str, type(None))

        def timing(key: str) -> Timing | None:
            return None if data[key] is None else Timing.from_json(data[key])

        device, source = (
            Profile.from_json(data["device"]),
            typed(data.get("source"), str, type(None)),
        )
        result = cls(
            **vars(TuningKey.from_json(data)),
            device=device,
            target=Target.parse(data["target"]),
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
            source=source,
            jit=None if source is None else tag_from_json(data, device.sm)[0],
        )
        if any(isinstance(value, float) and math.isnan(value) for value in result.bucket):
            raise ValueError(f"a bucket of {result.kernel} is not a number")
        return result


def result_key(key: TuningKey, device: Profile) -> str:
    typed_params = sorted((name, encode(value)) for name, value in key.params.items())
    # Dispatch takes 64 and 64.0 for one bucket, and other tools respell numbers.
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
    """Read, change and write under a lock. Of two results for one bucket the later stays."""
    from filelock import FileLock

    try:
        lock_folder.mkdir(parents=True, exist_ok=True)
        with FileLock(lock_folder / "tuning.lock"):
            results = {result.key: result for result in change(read_results(path))}
            ordered = [result.to_json() for result in sorted(results.values(), key=result_order)]
            version = format_version(result.jit for result in results.values())
            write_record(path, FORMAT, version, {"results": ordered})
    except OSError as error:
        raise Error(f"{path}: cannot lock it in {lock_folder}: {error.strerror}.") from None


def result_order(result: Result) -> tuple[object, ...]:
    params = sorted((name, encode(value)) for name, value in result.params.items())
    return result.kernel, result.device.name, params, result.tune_by, bucket_order(result.bucket)
