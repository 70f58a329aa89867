"""Compilation targets, and which of them a device runs best."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from kbundle.model.errors import SpellingError

_SPELLING = re.compile(r"(?:sm[_-]?)?([1-9]\d?)\.?(\d)([af]?)")
_TEGRA = frozenset({72, 87, 101, 110})
_SPECIFICITY = {"": 0, "f": 1, "a": 2}


KNOWN_CAPABILITIES = (70, 75, 80, 86, 87, 89, 90, 100, 103, 107, 110, 120, 121)


def capability(sm: int) -> str:
    return f"{sm // 10}.{sm % 10}"


@dataclass(frozen=True, order=True)
class Target:
    sm: int
    suffix: str = ""

    @classmethod
    def parse(cls, spelling: object) -> "Target":
        """Read `sm_90a`, `SM_90`, `90` or `9.0`. Raises SpellingError."""
        match = _SPELLING.fullmatch(str(spelling).strip().lower())
        if not match or int(match[1]) < 5:
            raise SpellingError(f"{spelling!r} is not a target.", "Write one like sm_80 or sm_90a.")
        return cls(int(match[1] + match[2]), match[3])

    @classmethod
    def native(cls, sm: int) -> "Target":
        """Return the target that has every feature of a capability.

        From 9.0 on, its code runs on that capability alone.
        """
        return cls(sm, "a" if sm >= 90 else "")

    def __str__(self) -> str:
        return f"sm_{self.sm}{self.suffix}"

    @cached_property
    def capabilities(self) -> list[int]:
        """Every capability that runs this target's code, even if no GPU has it."""
        if self.suffix == "a" or self.sm in _TEGRA:
            return [self.sm]
        return [sm for sm in range(self.sm, self.sm // 10 * 10 + 10) if sm not in _TEGRA]

    def requirement(self) -> str:
        """What the target needs, in words, for the error that refuses it."""
        if len(self.capabilities) == 1:
            return f"{self} runs on capability {capability(self.sm)} only"
        return f"{self} needs capability {capability(self.sm)} or a later {self.sm // 10}.x"


def fitting(targets: Iterable[Target], sm: int) -> list[Target]:
    """The targets that run on capability `sm`: the nearest first, then the most specific."""
    return sorted(
        (target for target in targets if sm in target.capabilities),
        key=lambda target: (target.sm, _SPECIFICITY[target.suffix]),
        reverse=True,
    )
