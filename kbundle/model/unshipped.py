"""What stands in a shipped bundle for all the kernels of a pattern that it leaves out."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from kbundle.model.catalog import Family
from kbundle.model.encoding import digest
from kbundle.model.records import Record

_MOST_DIGESTS = 256


@dataclass(frozen=True)
class NameFilter(Record):
    """Passes some names, in a size that does not grow with them. Of many, it passes others too."""

    prefix: str
    pattern: str
    digests: frozenset[str]
    """Of each name, if they are few."""

    @classmethod
    def of(cls, names: Collection[str], pattern: str) -> "NameFilter":
        if len(names) <= _MOST_DIGESTS:
            return cls("", "*", frozenset(map(_digest, names)))
        # The pattern may have matched a kernel's symbol, and not its name.
        fits = all(fnmatchcase(name, pattern) for name in names)
        prefix = os.path.commonprefix([*names])  # noqa: RUF071
        return cls(prefix, pattern if fits else "*", frozenset())

    def passes(self, name: str) -> bool:
        if self.digests:
            return _digest(name) in self.digests
        return name.startswith(self.prefix) and fnmatchcase(name, self.pattern)


@dataclass(frozen=True, kw_only=True)
class Unshipped(Family):
    """Its rules have every target that one of those kernels has, and `built` counts them all."""

    table: str
    names: NameFilter

    @staticmethod
    def label(table: str) -> str:
        """What reports call it."""
        return f"{table} (unshipped)"

    def member(self, kernel: str) -> Family:
        """With this, a call gets as far as its miss."""
        return Family(replace(self.rules, name=kernel))


def claimant(groups: Iterable[Unshipped], kernel: str) -> Unshipped | None:
    """The one that a kernel with no record is taken to be of: that with the narrowest filter."""

    def breadth(group: Unshipped) -> tuple[bool, int, bool, str]:
        names = group.names
        return not names.digests, -len(names.prefix), names.pattern == "*", group.table

    return min((group for group in groups if group.names.passes(kernel)), key=breadth, default=None)


def _digest(name: str) -> str:
    return digest(name)[:8]
