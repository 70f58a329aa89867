"""Chooses the kernels that share a record, in a build and in the bundle that is pruned from it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from kbundle.bundle.groups import Group
from kbundle.model.catalog import Family
from kbundle.model.recipe import Recipe
from kbundle.model.source_info import SourceInfo

MOST_UNGROUPED = 128
"""A pattern with no more matches than this gains too little from sharing a record."""
MOST_MEMBERS = 32_768
"""The most kernels in one group, so that even long names fit in one page of the bundle."""


def built_groups(
    recipe: Recipe, info: Mapping[str, SourceInfo], built: Mapping[str, int]
) -> Iterator[Group]:
    """Group the kernels that each large pattern matches. `built` counts each one's candidates."""
    for table, matches in recipe.matches.items():
        alike = defaultdict(list)
        for name in sorted(matches) if len(matches) > MOST_UNGROUPED else ():
            alike[info[table].entry_targets.get(name), built[name]].append(name)
        for (targets, count), names in alike.items():
            family = Family(recipe.kernels[names[0]].rules, built=count)
            for start in range(0, len(names), MOST_MEMBERS):
                yield Group(table, names[start : start + MOST_MEMBERS], family, targets)


def shipped_groups(built: Iterable[Group], apart: Collection[str]) -> Iterator[Group]:
    """Yield the groups without the kernels in `apart`, which get records of their own.

    Launching such a kernel then reads no list of names.
    """
    for group in built:
        if names := [name for name in group.names if name not in apart]:
            yield replace(group, names=names, family=replace(group.family, recorded=frozenset()))
