"""Stores the kernels of a pattern as one record, where they differ only in their names.

Nothing is lost: the reader gives each kernel the family and the source information that it had.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kbundle.bundle.format import MAX_MODULE, family_from_record, family_record
from kbundle.model.catalog import Family
from kbundle.model.encoding import typed
from kbundle.model.records import decoded, encoded
from kbundle.model.source_info import SourceInfo
from kbundle.model.targets import Target

_Sources = Mapping[str, SourceInfo]


@dataclass(frozen=True)
class Group:
    table: str
    names: Sequence[str]
    """The kernels' names, sorted. There is at least one."""
    family: Family
    """The family of any one member. The others differ only in name."""
    entry_targets: tuple[Target, ...] | None
    """Each member's value in the `entry_targets` of the table's `SourceInfo`."""

    def to_json(self) -> dict[str, Any]:
        own = {"names": list(_differences(self.names)), "only": encoded(self.entry_targets)}
        return family_record(self.family)[1] | own

    @classmethod
    def read(cls, table: str, data: Any) -> "Group":
        names = list(_names(typed(data["names"], list)))
        only = decoded(tuple[Target, ...] | None, data["only"])
        return cls(table, names, family_from_record(["kernel", names[0]], data), only)

    def member(self, name: str) -> Family:
        # The record is parsed again, since each expression holds its kernel's name for its errors.
        return family_from_record(["kernel", name], family_record(self.family)[1])


def without_members(sources: _Sources, groups: Iterable[Group]) -> _Sources:
    left = dict(sources)
    for group in groups:
        info, names = left[group.table], set(group.names)
        only = {name: own for name, own in info.entry_targets.items() if name not in names}
        entries = tuple(name for name in info.entries if name not in names)
        left[group.table] = replace(info, entries=entries, entry_targets=only)
    return left


def with_members(sources: _Sources, groups: Iterable[Group]) -> _Sources:
    whole = dict(sources)
    for group in groups:
        info, own = whole[group.table], group.entry_targets
        only = {**info.entry_targets, **({} if own is None else dict.fromkeys(group.names, own))}
        entries = tuple(sorted([*info.entries, *group.names]))
        whole[group.table] = replace(info, entries=entries, entry_targets=only)
    return whole


def _differences(names: Iterable[str]) -> Iterator[int | str]:
    """Encode each name as how many characters to drop from the previous name, and what to add.

    Generated names differ from their neighbours in the same few ways, so this compresses well.
    """
    previous = ""
    for name in names:
        shared, most = 0, min(len(previous), len(name))
        while shared < most:
            middle = (shared + most + 1) // 2
            shared, most = (
                (middle, most) if name[:middle] == previous[:middle] else (shared, middle - 1)
            )
        yield from (len(previous) - shared, name[shared:])
        previous = name


def _names(differences: list[Any]) -> Iterator[str]:
    """Decode what `_differences` wrote."""
    name, total = "", 0
    for dropped, added in zip(differences[::2], differences[1::2], strict=True):
        if not 0 <= dropped <= len(name) or total > MAX_MODULE:
            raise ValueError("a group's names are malformed")
        name = name[: len(name) - dropped] + added
        total += len(name)
        yield name
