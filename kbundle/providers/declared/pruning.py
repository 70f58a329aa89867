"""Makes the modules of the declared candidates that ship.

The candidates are compiled again without the others of their batch, in modules that depend only on
what is kept. So no other kernel's code ships, and neither the cache nor `-j` can change a byte.
Only ready machine code ships as it came.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from kbundle.bundle.format import Origin
from kbundle.bundle.reader import Bundle
from kbundle.bundle.writer import Contents
from kbundle.compiler.batching import can_split
from kbundle.compiler.builder import Builder
from kbundle.compiler.jobs import Outcome, Unit
from kbundle.compiler.planning import Place, with_table_types
from kbundle.model.code import Module, Variant
from kbundle.model.errors import CompileError, StaleError, listing, shortened
from kbundle.model.recipe import Recipe
from kbundle.model.warning import warning
from kbundle.providers.declared.building import toolchain_of
from kbundle.providers.declared.freshness import fingerprint
from kbundle.providers.declared.grouping import shipped_groups
from kbundle.providers.declared.needs import Needs

MAX_MODULE_ENTRIES = 32
"""Larger modules compress better, and smaller ones make the first call quicker."""

_Members = Mapping[str, list[Variant]]
"""The candidates of one module, by entry. Two kernels of a recipe may share an entry."""
_Groups = list[tuple[Unit, _Members]]


def compile_kept(
    recipe: Recipe, build: Bundle, needs: Needs, builder: Builder
) -> tuple[Contents, list[str]]:
    """Compile the kept candidates by themselves, and return the bundle's contents and notes."""
    groups = _groups(recipe, build, needs, builder.place)
    outcomes = builder.compile_alone([(unit, _symbols(members)) for unit, members in groups])
    made = list(zip((unit for unit, _ in groups), outcomes, strict=True))
    toolchain = toolchain_of(made)
    for tool, version in toolchain.items():
        if (built := build.origin.toolchain.get(tool, "none")) != version:
            raise StaleError(
                f"{recipe.build_path} was built with {tool} {built}, and this machine has "
                f"{version}.",
                "Install that one, or run `kbundle build` and `kbundle replay` here.",
            )
    variants, modules, kinds = [], list[Module](), []
    numbers: dict[int, int] = {}
    for (unit, members), outcome in zip(groups, outcomes, strict=True):
        for entry, message in outcome.rejected.items():
            source = shortened(unit.program.source)
            raise CompileError(
                f"{source}: {shortened(entry)} no longer compiles:\n{message.rstrip()}\n",
                "Fix what the compiler reports, then run `kbundle ship`.",
            )
        assert outcome.module is not None
        number = numbers.setdefault(id(outcome.module), len(modules))
        for entry, candidates in members.items():
            for old in candidates:
                function = with_table_types(recipe, old.candidate, outcome.functions[entry])
                variants.append(replace(old, function=function, module=number))
        if number == len(modules):
            modules.append(outcome.module)
            kinds.append(recipe.kernels[variants[-1].candidate.kernel].program.source)
    shipped, families = {name for name, _, _ in needs.kept}, needs.families()
    rest = list(shipped_groups(build.groups, {family.rules.name for family in families}))
    inputs = fingerprint(recipe, builder.sources, made)
    origin = Origin(toolchain, build.origin.source_info, inputs)
    contents = Contents(recipe.name, True, origin, families, variants, modules, kinds, groups=rest)
    return contents, [
        *_coverage_warnings(recipe, shipped),
        *_notes_on_extra_kernels(groups, outcomes),
    ]


def _groups(recipe: Recipe, build: Bundle, needs: Needs, place: Place) -> _Groups:
    units: dict[Unit, dict[str, list[Variant]]] = {}
    for (name, target, ordinal), reasons in sorted(needs.kept.items()):
        variant = build.variant(name, target, ordinal)
        assert variant is not None
        found = place(recipe.kernels[name], variant.candidate.params, target)
        assert found is not None
        unit, entry = found
        kept = replace(variant, kept_by=tuple(sorted(reasons)))
        units.setdefault(unit, {}).setdefault(entry, []).append(kept)
    groups: _Groups = []
    # Sorting is stable, so modules that resemble each other end up next to each other.
    for unit, members in sorted(units.items(), key=lambda i: (i[0].program.source, i[0].target)):
        entries = list(members)
        whole = len(entries) <= MAX_MODULE_ENTRIES or not can_split(entries)
        if whole or build.module(members[entries[0]][0].module).stateful:
            groups.append((unit, members))
            continue
        for start in range(0, len(entries), MAX_MODULE_ENTRIES):
            groups.append(
                (unit, {e: members[e] for e in entries[start : start + MAX_MODULE_ENTRIES]})
            )
    return groups


def _symbols(members: _Members) -> dict[str, str]:
    return {entry: variants[0].function.symbol for entry, variants in members.items()}


def _notes_on_extra_kernels(groups: _Groups, outcomes: list[Outcome]) -> list[str]:
    """List the files that ship with kernels that nothing launched. Only ready code can."""
    carried: dict[str, set[str]] = {}
    launched: dict[str, set[str]] = {}
    for (unit, members), outcome in zip(groups, outcomes, strict=True):
        carried.setdefault(unit.program.source, set()).update(outcome.functions)
        launched.setdefault(unit.program.source, set()).update(members)
    files = [
        f"{path} ({len(extra):,} of {len(symbols):,})"
        for path, symbols in carried.items()
        if (extra := symbols - launched[path])
    ]
    note = "These files ship whole, and carry kernels that were not launched"
    return [f"{note}: {listing(files)}."] if files else []


def _coverage_warnings(recipe: Recipe, shipped: set[str]) -> Iterator[str]:
    if unused := sorted(recipe.kernels.keys() - shipped):
        yield warning(
            "never-launched", f"No workload launches {listing(unused)}, so none of that is shipped."
        )
    if dynamic := [name for name in sorted(shipped) if recipe.kernels[name].rules.shape_dependent]:
        yield warning(
            "shape-dependent",
            f"`where` reads arguments of {listing(dynamic)}, so a shape that no workload had may "
            "find no candidate. Cover the range with `warm` in a workload.",
        )
