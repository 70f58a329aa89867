"""Whether a bundle still matches its recipe and sources. Telling needs no compiler."""

import posixpath
from collections.abc import Iterable, Mapping, Set
from typing import Any

from kbundle.compiler.jobs import Outcome, Unit
from kbundle.compiler.languages import LANGUAGES
from kbundle.compiler.python import installed
from kbundle.compiler.python.imports import files_of
from kbundle.compiler.source_files import FOLDER
from kbundle.compiler.sources import Sources
from kbundle.model.encoding import digest
from kbundle.model.errors import listing
from kbundle.model.recipe import KernelSpec, Program, Recipe

_DIGITS = 12


def fingerprint(
    recipe: Recipe, sources: Sources, outcomes: Iterable[tuple[Unit, Outcome]]
) -> dict[str, Any]:
    """The system's headers are left out, since the machine that compares may have others."""
    named = (program.source for program in recipe.programs.values())
    paths = _fingerprints(recipe, sources, named)
    for unit, outcome in outcomes:
        if LANGUAGES[unit.program.language].ready:
            continue
        language = unit.program.language
        for path in (*outcome.reads, *_installed_source(unit.program, outcome)):
            # Of all that is missing under a missing folder, one line says enough.
            while (parent := posixpath.dirname(path)) and not sources.look(language, parent):
                if parent.startswith("<"):
                    break
                path = parent
            paths[path] = _fingerprint(sources, path)
    return {"kernels": _kernels(recipe), "paths": paths}


def change_since(recipe: Recipe, inputs: Mapping[str, Any], new_tables: Set[str]) -> str | None:
    """What has changed since `fingerprint` gave `inputs`, in words, or None.

    `new_tables` are those that the bundle did not describe, and that `recipe` therefore lacks.
    """
    if "paths" not in inputs:
        return "an earlier release made it"
    then, now = inputs["kernels"], _kernels(recipe)
    changed = {name for name in {*then, *now} if then.get(name) != now.get(name)}
    if edited := sorted(changed | new_tables):
        return f"the recipe's {listing(f'kernels.{name}' for name in edited)} changed"
    paths = [
        path.removeprefix(installed.ROOT)
        for path, new in _fingerprints(recipe, Sources(recipe.folder), inputs["paths"]).items()
        # Git keeps no empty folder, and whatever was read in one has a line of its own.
        if new != (old := inputs["paths"][path]) and (new or (path[0] != "<" and old != FOLDER))
    ]
    return f"{listing(paths, most=4)} changed" if paths else None


def why_unknown(recipe: Recipe, inputs: Mapping[str, Any]) -> str | None:
    """Why `change_since` has nothing to go by, if it has not."""
    if "paths" not in inputs:
        return "an earlier release made it, and kept no record of its sources"
    files = {program.source for program in recipe.programs.values()}
    files = {path for path in inputs["paths"] if path in files or path[0] == "<"}
    now = _fingerprints(recipe, Sources(recipe.folder), sorted(files))
    absent = [path for path, found in now.items() if inputs["paths"][path] and not found]
    names = listing((path.removeprefix(installed.ROOT) for path in absent), most=4)
    return f"this machine lacks {names}" if absent else None


def _installed_source(program: Program, outcome: Outcome) -> list[str]:
    return [
        path for path in files_of(program.source, [installed.ROOT]) if path in outcome.system_reads
    ]


def _fingerprints(recipe: Recipe, sources: Sources, paths: Iterable[str]) -> dict[str, str]:
    """A source of ready code has one for all of its files, which may be tens of thousands."""
    tables = {spec.table: spec for spec in recipe.kernels.values() if spec.language.ready}
    ready: dict[str, list[KernelSpec]] = {}
    for _, spec in sorted(tables.items()):
        ready.setdefault(spec.program.source, []).append(spec)

    def of_ready(source: str) -> str:
        found = [sources.ready.digest(source, spec.rules.space) for spec in ready[source]]
        return digest(found)[:_DIGITS] if any(found) else ""

    distinct = dict.fromkeys(paths)
    return {p: of_ready(p) if p in ready else _fingerprint(sources, p) for p in distinct}


def _fingerprint(sources: Sources, path: str) -> str:
    found = sources.look("triton" if path.startswith(installed.ROOT) else "cuda", path)
    return found.fingerprint[:_DIGITS] if found else ""


def _kernels(recipe: Recipe) -> dict[str, str]:
    """By table. The matches of a pattern differ only in their names and targets."""
    tables: dict[str, list[object]] = {}
    for name, spec in recipe.kernels.items():
        if spec.table not in tables:
            listed = [str(target) for target in spec.listed_targets]
            tables[spec.table] = [vars(spec.program), spec.rules.to_json(), listed]
        tables[spec.table].append([name, *map(str, spec.rules.targets)])
    return {table: digest(parts)[:_DIGITS] for table, parts in tables.items()}
