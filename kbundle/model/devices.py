"""Device profiles: what dispatch needs to know of a GPU model, with or without the GPU."""

import re
from dataclasses import dataclass

from kbundle.model.errors import suggestion
from kbundle.model.records import Record
from kbundle.model.targets import Target

MOST_GPUS = 64
"""In one dry run."""
_SHARED_KIB = {70: 96, 72: 96, 75: 64, 80: 163, 87: 163}


@dataclass(frozen=True)
class Profile(Record):
    name: str
    """As the driver reports it. Tuned winners are matched on this."""
    sm: int
    sm_count: int
    max_shared: int
    """The most shared memory that a block may opt in to, in bytes."""

    @classmethod
    def typical(cls, name: str, sm: int, sm_count: int) -> "Profile":
        """A device with the limits that come with its capability."""
        kib = _SHARED_KIB.get(sm, 48 if sm < 70 else 227 if 90 <= sm < 120 else 99)
        return cls(name, sm, sm_count, kib * 1024)

    @property
    def id(self) -> str:
        """The short name used in recipes and trace file names."""
        return _IDS.get(self.name) or re.sub(r"\W+", "-", self.name.lower()).strip("-")


# The first card of each capability is its typical device.
BUILT_IN = {
    "t4": Profile.typical("Tesla T4", 75, 40),
    "a100": Profile.typical("NVIDIA A100-SXM4-80GB", 80, 108),
    "a30": Profile.typical("NVIDIA A30", 80, 56),
    "a10": Profile.typical("NVIDIA A10", 86, 72),
    "a10g": Profile.typical("NVIDIA A10G", 86, 80),
    "a40": Profile.typical("NVIDIA A40", 86, 84),
    "rtx3090": Profile.typical("NVIDIA GeForce RTX 3090", 86, 82),
    "l4": Profile.typical("NVIDIA L4", 89, 58),
    "l40": Profile.typical("NVIDIA L40", 89, 142),
    "l40s": Profile.typical("NVIDIA L40S", 89, 142),
    "rtx4090": Profile.typical("NVIDIA GeForce RTX 4090", 89, 128),
    "h100": Profile.typical("NVIDIA H100 80GB HBM3", 90, 132),
    "h100-pcie": Profile.typical("NVIDIA H100 PCIe", 90, 114),
    "h200": Profile.typical("NVIDIA H200", 90, 132),
    "b200": Profile.typical("NVIDIA B200", 100, 148),
    "rtx5090": Profile.typical("NVIDIA GeForce RTX 5090", 120, 170),
    "gb10": Profile.typical("NVIDIA GB10", 121, 48),
}
_IDS = {profile.name: name for name, profile in BUILT_IN.items()}


def typical_device(sm: int) -> Profile:
    """A well-known card of capability `sm`, or a generic one with the nearest card's SM count."""
    nearest = min(BUILT_IN.values(), key=lambda profile: abs(profile.sm - sm))
    return nearest if nearest.sm == sm else Profile.typical(f"sm_{sm}", sm, nearest.sm_count)


def find_device(spelling: object) -> Profile:
    """The profile for a card's short name, its full name or a target. Raises ValueError."""
    name = _IDS.get(str(spelling), str(spelling).strip().lower())
    if name in BUILT_IN:
        return BUILT_IN[name]
    try:
        return typical_device(Target.parse(spelling).sm)
    except ValueError:
        hint = suggestion(name, BUILT_IN)
        raise ValueError(f"unknown device {spelling!r}. {hint}") from None
