"""Folds the kernels of a pattern that do not ship into one record, whatever their number."""

from collections.abc import Mapping
from dataclasses import replace

from kbundle.model.catalog import Exemptions, Family
from kbundle.model.recipe import Recipe
from kbundle.model.source_info import SourceInfo
from kbundle.model.unshipped import NameFilter, Unshipped, claimant


def folded(
    recipe: Recipe,
    info: Mapping[str, SourceInfo],
    built: Mapping[str, Family],
    needed: list[Family],
    shipped: set[str],
) -> tuple[list[Family], dict[str, SourceInfo]]:
    """The families and the source information of the shipped bundle.

    `built` has every kernel's family, and `needed` those that a trace or a rule names.
    """
    named = {*recipe.named, *shipped}
    own = {f.rules.name: f for f in needed if f.rules.name in named or f.exemptions != Exemptions()}
    left = {t: [name for name in names if name not in own] for t, names in recipe.matches.items()}
    groups = [_group(recipe, table, info[table], names) for table, names in left.items() if names]
    for group in groups if len(groups) > 1 else ():
        # Filters may overlap, and a miss must be logged by the kernel's own rules.
        alike = {other.table for other in groups if _same_rules(other, group)}
        for name in left[group.table]:
            if (claimant(groups, name) or group).table not in alike:
                own[name] = replace(built[name], recorded=frozenset())
    listed = {t: [name for name in names if name in own] for t, names in recipe.matches.items()}
    families = list(own.values())
    for group in groups:
        total = info[group.table].built or sum(built[n].built for n in recipe.matches[group.table])
        rest = total - sum(own[name].built for name in listed[group.table])
        families.append(replace(group, built=rest))
    return families, {**info, **{table: info[table].narrowed(listed[table]) for table in listed}}


def _group(recipe: Recipe, table: str, info: SourceInfo, names: list[str]) -> Unshipped:
    spec = recipe.tables[table]
    targets = {t for name in names for t in info.entry_targets.get(name, spec.rules.targets)}
    rules = replace(spec.rules, name=Unshipped.label(table), targets=tuple(sorted(targets)))
    return Unshipped(rules, table=table, names=NameFilter.of(names, spec.program.entry))


def _same_rules(one: Unshipped, other: Unshipped) -> bool:
    return bool(one.rules.to_json() == other.rules.to_json())
