"""The tuned winners that a bundle carries, and which of them a device follows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kbundle.model.candidates import Bucket, Params, Value
from kbundle.model.devices import Profile
from kbundle.model.encoding import compact, typed
from kbundle.model.records import Record, decoded
from kbundle.model.rules import Rules
from kbundle.model.tags import tag_from_json, tag_to_json
from kbundle.model.targets import Target

Config = Mapping[str, Value]
"""The parameters that a race chooses: a kernel's `tune`, or one of an autotuner's configs."""
Times = tuple[float | None, float | None]


@dataclass(frozen=True)
class TuningKey(Record):
    """The kernel, parameters and bucket that one race finds a winner for."""

    kernel: str
    params: Mapping[str, Value]
    """A declared kernel's `params`, or the dtype of each array that an autotuner is given."""
    tune_by: tuple[str, ...]
    bucket: Bucket
    """The values of `tune_by`."""

    def __post_init__(self) -> None:
        if len(self.bucket) != len(self.tune_by):
            raise ValueError(f"a bucket of {self.kernel} does not match its tune_by")

    @property
    def values(self) -> dict[str, Value]:
        return dict(zip(self.tune_by, self.bucket, strict=True))

    @property
    def series(self) -> bytes:
        """A value that is equal for two keys if their buckets can be compared."""
        return compact([self.kernel, self.params, self.tune_by])


@dataclass(frozen=True)
class Decision:
    """A choice that a JIT makes by its own timings, and that changes which kernels there are."""

    config: Config
    timings: Mapping[str, float] = field(default_factory=dict)
    """The microseconds that each choice took, by its name. An untimed default has none."""


@dataclass(frozen=True)
class Winner:
    """The config that one key gets on one device."""

    key: TuningKey
    device: Profile
    target: Target
    config: Config | None
    """The winning config, or None if an autotuner is to race all the shipped configs."""
    time_us: float | None = None
    default_us: float | None = None
    """The times of the winner and the default, if there was a race. Dispatch does not read them."""
    candidate: str | None = None
    """The stable hash that a race's winner has in the first call with this key."""
    ordinal: int = -1
    """The winner's ordinal, if its kernel is declared."""
    jit: str | None = None
    timings: Mapping[str, float] | None = None
    """The timings of a `Decision`, or None for any other winner."""

    @classmethod
    def numbered(
        cls,
        rules: Rules,
        ordinal: int,
        bucket: Bucket,
        device: Profile,
        target: Target,
        times: Times,
    ) -> "Winner":
        params, config, candidate = rules.split(ordinal)
        key = TuningKey(rules.name, params, rules.bucket_names, bucket)
        return cls(key, device, target, config, *times, candidate, ordinal)

    def to_json(self) -> dict[str, Any]:
        """Return the JSON. A declared winner stores only its ordinal: its rules give the rest."""
        own = {"target": str(self.target), "bucket": self.key.bucket, "ordinal": self.ordinal}
        if self.jit:
            own = {"config": self.config, "candidate": self.candidate, **vars(self.key)}
        times = {"time_us": self.time_us, "default_us": self.default_us}
        own |= {} if self.timings is None else {"timings": self.timings}
        return {"device": self.device.to_json()} | own | times | tag_to_json(self.jit, self.target)

    @classmethod
    def from_json(cls, data: Any, rules: Rules | None = None) -> "Winner":
        device = Profile.from_json(data["device"])
        time, default = (typed(data[n], float, int, type(None)) for n in ("time_us", "default_us"))
        if rules is None:
            jit, target = tag_from_json(data, device.sm)
            config = None if data["config"] is None else decoded(Params, data["config"])
            key, candidate = TuningKey.from_json(data), typed(data["candidate"], str, type(None))
            timings = decoded(Mapping[str, float] | None, data.get("timings"))
            return cls(key, device, target, config, time, default, candidate, -1, jit, timings)
        ordinal, bucket = typed(data["ordinal"], int), decoded(Bucket, data["bucket"])
        if not 0 <= ordinal < rules.space.size:
            raise ValueError(f"a winner of {rules.name} does not fit its rules")
        target = Target.parse(data["target"])
        return cls.numbered(rules, ordinal, bucket, device, target, (time, default))


def applicable(
    winners: Iterable[Winner], span: range, device: Profile, target: Target
) -> dict[Bucket, int]:
    """Return the winners of one `params` combination that `device` follows, by bucket.

    They are the device's own or, failing that, those of the nearest device tuned for `target`.
    """
    relevant = [
        winner
        for winner in winners
        if winner.ordinal in span and (winner.device.name == device.name or winner.target == target)
    ]

    def distance(other: Profile) -> tuple[bool, int, int, str]:
        gap = abs(other.sm_count - device.sm_count)
        return other.name != device.name, abs(other.sm - device.sm), gap, other.name

    nearest = min((winner.device for winner in relevant), key=distance, default=device)
    return {w.key.bucket: w.ordinal for w in relevant if w.device.name == nearest.name}
