"""Device profiles: what dispatch needs to know of a GPU model, with or without the GPU."""

import re
from dataclasses import dataclass, field
from typing import Any

from kbundle.model.errors import SpellingError
from kbundle.model.records import Record
from kbundle.model.targets import Target

MOST_GPUS = 64
"""The most GPUs that one dry run can have."""
_SHARED_KIB = {70: 96, 72: 96, 75: 64, 80: 163, 87: 163}


@dataclass(frozen=True)
class Profile(Record):
    name: str
    """The name that the driver reports. Tuned winners are matched on it."""
    sm: int
    sm_count: int
    max_shared: int
    """The most shared memory that a block may opt in to, in bytes."""
    memory_gib: int | None = field(default=None, compare=False, repr=False)
    """The memory that a recipe gives the card, for its dry run to report.

    A real GPU's profile lacks it and must still match, so it is neither compared nor written.
    """

    def to_json(self) -> Any:
        return {key: value for key, value in super().to_json().items() if key != "memory_gib"}

    def to_dry_run_json(self) -> Any:
        """Return the JSON from which a dry run's processes read the profile, with its memory."""
        return super().to_json()

    @classmethod
    def typical(cls, name: str, sm: int, sm_count: int) -> "Profile":
        """Return a device with the shared memory that its capability usually has."""
        kib = _SHARED_KIB.get(sm, 48 if sm < 70 else 227 if 90 <= sm < 120 else 99)
        return cls(name, sm, sm_count, kib * 1024)

    @property
    def id(self) -> str:
        """The short name used in recipes and trace file names."""
        return _IDS.get(self.name) or self.long_id

    @property
    def long_id(self) -> str:
        """The `id` of a card that is not built in, which is made from its full name."""
        return re.sub(r"\W+", "-", self.name.lower()).strip("-")


BUILT_IN = {
    "t4": Profile.typical("Tesla T4", 75, 40),
    "a100": Profile.typical("NVIDIA A100-SXM4-80GB", 80, 108),
    "a100-40gb": Profile.typical("NVIDIA A100-SXM4-40GB", 80, 108),
    "a100-pcie": Profile.typical("NVIDIA A100 80GB PCIe", 80, 108),
    "a100-pcie-40gb": Profile.typical("NVIDIA A100-PCIE-40GB", 80, 108),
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
    "h100-nvl": Profile.typical("NVIDIA H100 NVL", 90, 132),
    "h20": Profile.typical("NVIDIA H20", 90, 78),
    "h200": Profile.typical("NVIDIA H200", 90, 132),
    "gh200": Profile.typical("NVIDIA GH200 480GB", 90, 132),
    "gh200-120gb": Profile.typical("NVIDIA GH200 120GB", 90, 132),
    "b200": Profile.typical("NVIDIA B200", 100, 148),
    "gb200": Profile.typical("NVIDIA GB200", 100, 152),
    "b300": Profile.typical("NVIDIA B300 SXM6 AC", 103, 148),
    "rtx5090": Profile.typical("NVIDIA GeForce RTX 5090", 120, 170),
    "rtx-pro-6000": Profile.typical("NVIDIA RTX PRO 6000 Blackwell Server Edition", 120, 188),
    "rtx-pro-6000-workstation": Profile.typical(
        "NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 120, 188
    ),
    "gb10": Profile.typical("NVIDIA GB10", 121, 48),
}
_IDS = {profile.name: name for name, profile in BUILT_IN.items()}
_TYPICAL = ("t4", "a100", "a10", "l4", "h100", "b200", "rtx5090", "gb10")
"""The cards that a bare target stands for. An addition would outdate that target's traces."""
_CUSTOM = '{ name = "NVIDIA RTX A6000", capability = "8.6", sm_count = 84, memory = "48 GiB" }'


def nearest_typical_card(sm: int) -> Profile:
    return min((BUILT_IN[name] for name in _TYPICAL), key=lambda profile: abs(profile.sm - sm))


def typical_device(sm: int) -> Profile:
    """Return the typical card of a capability, or a generic one with the nearest's SM count."""
    nearest = nearest_typical_card(sm)
    return nearest if nearest.sm == sm else Profile.typical(f"sm_{sm}", sm, nearest.sm_count)


def find_device(spelling: object) -> Profile:
    """Return the profile for a card's short name, its full name or a target.

    Case and punctuation in a name do not matter. Raises SpellingError.
    """
    for name, profile in BUILT_IN.items():
        if _folded(spelling) in (_folded(name), _folded(profile.name)):
            return profile
    try:
        return typical_device(Target.parse(spelling).sm)
    except ValueError:
        raise SpellingError(f"unknown device {spelling!r}.", _choices(spelling)) from None


def _folded(spelling: object) -> str:
    return re.sub(r"nvidia|[\W_]", "", str(spelling).lower())


def _choices(spelling: object) -> str:
    """Never guess the nearest name: an H800 or an A6000 is another card, and not a typo."""
    words = set(re.findall(r"[a-z\d]+", str(spelling).lower()))
    variants = [f"{id} ({card.name})" for id, card in BUILT_IN.items() if id.split("-")[0] in words]
    # "rtx" starts the names of unrelated cards.
    same_model = [text for text in variants if not text.startswith("rtx-")]
    return (
        f"The built-in cards{' of that model' * bool(same_model)} are "
        f"{', '.join(same_model or BUILT_IN)}. For any other card, put a table in the recipe's "
        f"`devices`, such as {_CUSTOM}."
    )
