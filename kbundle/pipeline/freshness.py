"""Whether a build still matches its recipe and sources. Telling needs no compiler."""

from collections.abc import Iterable, Mapping, Set
from dataclasses import astuple
from typing import Any

from kbundle.compiler.jobs import Outcome, Unit
from kbundle.compiler.sources import Sources
from kbundle.model.encoding import digest
from kbundle.model.errors import listing
from kbundle.model.recipe import Program, Recipe


def fingerprint(
    recipe: Recipe, sources: Sources, outcomes: Iterable[tuple[Unit, Outcome]]
) -> dict[str, Any]:
    reads: dict[tuple[str, str, tuple[str, ...]], set[str]] = {}
    for unit, outcome in outcomes:
        key = unit.program.source, unit.program.language, unit.program.include
        reads.setdefault(key, set()).update(outcome.reads)
    files = []
    for (source, language, include), paths in sorted(reads.items()):
        program = Program(source, "", language, include=include)
        whole = sources.digest(program, tuple(sorted(paths)))
        each = {path: sources.digest(program, (path,)) for path in sorted(paths)}
        files.append([source, language, include, whole, each])
    return {"kernels": _kernels(recipe), "files": files}


def change_since(recipe: Recipe, inputs: Mapping[str, Any], new_tables: Set[str]) -> str | None:
    """What has changed since `fingerprint` gave `inputs`, in words, or None.

    `new_tables` are those that the build did not describe, and that `recipe` therefore lacks.
    """
    then, now = inputs.get("kernels", {}), _kernels(recipe)
    changed = {name for name in {*then, *now} if then.get(name) != now.get(name)}
    if edited := sorted(changed | new_tables):
        return f"the recipe's {listing(f'kernels.{name}' for name in edited)} changed"
    sources = Sources(recipe.folder)
    for source, language, include, whole, each in inputs["files"]:
        program = Program(source, "", language, include=tuple(include))
        if sources.digest(program, tuple(sorted(each))) != whole:
            paths = [path for path, old in each.items() if sources.digest(program, (path,)) != old]
            return f"{listing(paths) or f'a header of {source}'} changed"
    return None


def _kernels(recipe: Recipe) -> dict[str, str]:
    return {
        name: digest([astuple(spec.program), spec.rules.to_json()])
        for name, spec in recipe.kernels.items()
    }
