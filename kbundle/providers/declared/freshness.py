"""Tells whether a bundle still matches its recipe and sources, without a compiler."""

from collections.abc import Iterable, Mapping
from typing import Any

from kbundle.bundle.format import Origin
from kbundle.compiler.builder import index_of
from kbundle.compiler.index import Index
from kbundle.compiler.jobs import Outcome, Unit
from kbundle.compiler.python import installed
from kbundle.compiler.source_files import FOLDER
from kbundle.compiler.sources import Sources
from kbundle.model.encoding import digest
from kbundle.model.errors import listing
from kbundle.model.recipe import KernelSpec, ParsedRecipe, Recipe

_DIGITS = 12


def fingerprint(
    recipe: Recipe, sources: Sources, outcomes: Iterable[tuple[Unit, Outcome]]
) -> dict[str, Any]:
    """Return digests of the recipe's kernels and of the files that compiling them read."""
    paths = [program.source for program in recipe.programs.values()]
    for unit, outcome in outcomes:
        paths += index_of(unit.program).inputs(sources, unit, outcome)
    inputs = {
        "kernels": _kernels(recipe, recipe.named),
        "paths": _fingerprints(recipe, sources, paths),
    }
    return {**inputs, "patterns": _patterns(recipe)} if recipe.matches else inputs


def change_since(parsed: ParsedRecipe, origin: Origin, sources: Sources) -> str | None:
    """Describe what has changed since a bundle's `fingerprint` was taken, or return None."""
    recipe, inputs = parsed.complete(origin.source_info), origin.inputs
    new_tables = parsed.source_dependent.keys() - origin.source_info.keys()
    if "paths" not in inputs:
        return "an earlier release made it"
    if "patterns" in inputs:
        then = inputs["kernels"] | inputs["patterns"]
        now = _kernels(recipe, recipe.named) | _patterns(recipe)
    else:
        then, now = inputs["kernels"], _kernels(recipe, recipe.kernels)
    changed = {name for name in {*then, *now} if then.get(name) != now.get(name)}
    if edited := sorted(changed | new_tables):
        return f"the recipe's {listing(f'kernels.{name}' for name in edited)} changed"
    paths = [
        path.removeprefix(installed.ROOT)
        for path, new in _fingerprints(recipe, sources, inputs["paths"]).items()
        # A folder that has gone is no change: Git keeps no empty folder, and each file that was
        # read has its own entry.
        if new != (old := inputs["paths"][path]) and (new or (path[0] != "<" and old != FOLDER))
    ]
    return f"{listing(paths, most=4)} changed" if paths else None


def why_uncheckable(recipe: Recipe, inputs: Mapping[str, Any], sources: Sources) -> str | None:
    """Return why `change_since` cannot check the sources, or None if it can."""
    if "paths" not in inputs:
        return "an earlier release made it, and kept no record of its sources"
    files = {program.source for program in recipe.programs.values()}
    files = {path for path in inputs["paths"] if path in files or path[0] == "<"}
    now = _fingerprints(recipe, sources, sorted(files))
    absent = [path for path, found in now.items() if inputs["paths"][path] and not found]
    names = listing((path.removeprefix(installed.ROOT) for path in absent), most=4)
    return f"this machine lacks {names}" if absent else None


def _fingerprints(recipe: Recipe, sources: Sources, paths: Iterable[str]) -> dict[str, str]:
    named: dict[str, list[KernelSpec]] = {}
    for _, spec in sorted(recipe.tables.items()):
        named.setdefault(spec.program.source, []).append(spec)

    def of(path: str) -> str:
        index = index_of(specs[0].program) if (specs := named.get(path, [])) else Index
        return index.fingerprint(sources, path, specs)[:_DIGITS]

    return {path: of(path) for path in dict.fromkeys(paths)}


def _kernels(recipe: Recipe, names: Iterable[str]) -> dict[str, str]:
    """Digest these kernels by table, since a pattern's matches differ only in name and targets."""
    tables: dict[str, list[object]] = {}
    for name in names:
        if (spec := recipe.kernels[name]).table not in tables:
            tables[spec.table] = _settings(spec)
        tables[spec.table].append([name, *map(str, spec.rules.targets)])
    return {table: digest(parts)[:_DIGITS] for table, parts in tables.items()}


def _patterns(recipe: Recipe) -> dict[str, str]:
    """Digest each pattern's table. Its matches are left out, since the sources decide those."""
    return {table: digest(_settings(recipe.tables[table]))[:_DIGITS] for table in recipe.matches}


def _settings(spec: KernelSpec) -> list[object]:
    return [vars(spec.program), spec.rules.to_json(), list(map(str, spec.listed_targets))]
