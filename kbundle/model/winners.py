"""The tuned winners that a bundle carries, and the order in which a call tries them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kbundle.model.candidates import Bucket, bucket_from_json, bucket_order
from kbundle.model.devices import Profile
from kbundle.model.encoding import typed
from kbundle.model.targets import Target


@dataclass(frozen=True)
class Winner:
    device: Profile
    target: Target
    bucket: Bucket
    ordinal: int
    time_us: float | None = None
    default_us: float | None = None
    """The times are for reports. Dispatch does not read them."""

    def to_json(self) -> dict[str, Any]:
        return {
            "device": self.device.to_json(),
            "target": str(self.target),
            "bucket": self.bucket,
            "ordinal": self.ordinal,
            "time_us": self.time_us,
            "default_us": self.default_us,
        }

    @classmethod
    def from_json(cls, data: Any) -> "Winner":
        return cls(
            Profile.from_json(data["device"]),
            Target.parse(data["target"]),
            bucket_from_json(data["bucket"]),
            typed(data["ordinal"], int),
            *(typed(data[key], float, int, type(None)) for key in ("time_us", "default_us")),
        )


def applicable(
    winners: Iterable[Winner], span: range, device: Profile, target: Target
) -> dict[Bucket, int]:
    """The winners of one `params` combination that `device` follows, by bucket.

    They are the device's own or, failing that, those of the likest device tuned for `target`.
    """
    relevant = [
        winner
        for winner in winners
        if winner.ordinal in span and (winner.device.name == device.name or winner.target == target)
    ]

    def unlikeness(other: Profile) -> tuple[bool, int, int, str]:
        gap = abs(other.sm_count - device.sm_count)
        return other.name != device.name, abs(other.sm - device.sm), gap, other.name

    likest = min((winner.device for winner in relevant), key=unlikeness, default=device)
    return {w.bucket: w.ordinal for w in relevant if w.device.name == likest.name}


def nearest_first(table: Mapping[Bucket, int], bucket: Bucket) -> Sequence[int]:
    """Winners by the summed log ratio of their bucket to `bucket`; a tie goes to the larger."""
    larger_first = sorted(table, key=bucket_order, reverse=True)
    return [table[other] for other in sorted(larger_first, key=lambda b: _distance(b, bucket))]


def _distance(one: Bucket, other: Bucket) -> tuple[int, float]:
    """How many values have no ratio (text, or zero against non-zero), then the others' product.

    One division at the end keeps equal products equal, which a sum of logarithms would not.
    """
    unlike = 0
    larger: float = 1
    smaller: float = 1
    for a, b in zip(one, other, strict=False):
        if a == b:
            continue
        if isinstance(a, str) or isinstance(b, str) or a * b <= 0:
            unlike += 1
        else:
            larger *= max(abs(a), abs(b))
            smaller *= min(abs(a), abs(b))
    return unlike, larger / smaller
