"""Captured kernels, as recipes ask for them and as bundles hold them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from kbundle.model.candidates import Bucket, Value, bucket_from_json, params_from_json
from kbundle.model.code import Function, Variant
from kbundle.model.devices import Profile
from kbundle.model.encoding import compact, typed
from kbundle.model.specializations import Specialization
from kbundle.model.targets import Target

Config = Mapping[str, Value]
"""One of an autotuner's configs, with its values spelled as parameters are."""


@dataclass(frozen=True)
class CaptureSettings:
    """The recipe's `[capture]` table."""

    skip: tuple[str, ...] = ()
    untuned: str = "all"
    generic: bool = False

    def skips(self, kernel: str) -> bool:
        return any(fnmatchcase(kernel, pattern) for pattern in self.skip)

    def to_json(self) -> dict[str, Any]:
        return vars(self)

    @classmethod
    def from_json(cls, data: Any) -> "CaptureSettings":
        skip = tuple(typed(pattern, str) for pattern in data["skip"])
        return cls(skip, typed(data["untuned"], str), typed(data["generic"], bool))


@dataclass(frozen=True)
class TuningKey:
    """What an autotuner keeps one choice for."""

    kernel: str
    params: Mapping[str, Value]
    """The dtype of each array."""
    tune_by: tuple[str, ...]
    bucket: Bucket
    """The values of the `tune_by` arguments."""

    @property
    def values(self) -> dict[str, Value]:
        return dict(zip(self.tune_by, self.bucket, strict=True))

    @property
    def series(self) -> bytes:
        """Equal for keys whose buckets can be compared."""
        return compact([self.kernel, self.params, self.tune_by])


@dataclass(frozen=True)
class Decision:
    """The config that one key gets on one device."""

    key: TuningKey
    device: Profile
    config: Config | None
    """None where the autotuner is to race all that are shipped."""
    time_us: float | None = None
    """Known if it won a race."""
    default_us: float | None = None
    candidate: str | None = None
    """The stable hash that a winning config had in the first call with this key."""

    def to_json(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "key"}
        return {**vars(self.key), **own, "device": self.device.to_json()}

    @classmethod
    def from_json(cls, data: Any) -> "Decision":
        key = TuningKey(
            typed(data["kernel"], str),
            params_from_json(data["params"]),
            tuple(typed(name, str) for name in data["tune_by"]),
            bucket_from_json(data["bucket"]),
        )
        if len(key.bucket) != len(key.tune_by):
            raise ValueError(f"a key of {key.kernel} does not match its names")
        config = None if data["config"] is None else params_from_json(data["config"])
        time, default = (typed(data[n], float, int, type(None)) for n in ("time_us", "default_us"))
        candidate = typed(data["candidate"], str, type(None))
        return cls(key, Profile.from_json(data["device"]), config, time, default, candidate)


@dataclass(frozen=True)
class CapturedVariant:
    variant: Variant
    specialization: Specialization
    source: str
    """The digest of the `KernelSource` that it was compiled from."""
    metadata: Mapping[str, Any]
    """Triton's, which programs may read."""


@dataclass(frozen=True)
class CapturedKernel:
    name: str
    built: int = 0
    decisions: Sequence[Decision] = ()
    unusable: frozenset[str] = frozenset()
    """By `code_key`: what a workload asked for that does not compile, and configs that the device
    cannot run. Their absence is no miss."""

    def to_json(self) -> dict[str, Any]:
        decisions = [decision.to_json() for decision in self.decisions]
        return {"built": self.built, "decisions": decisions, "unusable": sorted(self.unusable)}

    @classmethod
    def from_json(cls, name: str, data: Any) -> "CapturedKernel":
        decisions = tuple(map(Decision.from_json, data["decisions"]))
        unusable = frozenset(typed(key, str) for key in data["unusable"])
        return cls(name, typed(data["built"], int), decisions, unusable)


@dataclass(frozen=True)
class Capture:
    """A bundle's captured part."""

    settings: CaptureSettings
    kernels: Sequence[CapturedKernel] = field(default_factory=list)
    variants: Sequence[CapturedVariant] = field(default_factory=list)


@dataclass(frozen=True)
class Shortage:
    """What code needs more of than a device has."""

    resource: str
    needed: int
    limit: int


def shortage(function: Function, metadata: Mapping[str, Any], device: Profile) -> Shortage | None:
    """The tests that Triton makes when it loads a kernel."""
    threads = function.block[0] if function.block else 0
    needs = [
        Shortage("shared memory", function.dynamic_shared, device.max_shared),
        Shortage("tensor memory", metadata.get("tmem_size") or 0, 576 if device.sm == 107 else 512),
        Shortage("threads", threads, min(function.threads_that_fit, 1024)),
    ]
    return next((need for need in needs if need.needed > need.limit), None)


def triton_target(sm: int) -> Target:
    """From 9.0 on, Triton writes code for one capability only."""
    return Target(sm, "a" if sm >= 90 else "")


def code_key(specialization: Specialization, source: str, target: Target) -> str:
    return f"{source}/{specialization.key}@{target}"
