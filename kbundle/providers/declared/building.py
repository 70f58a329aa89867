"""Compiles every declared candidate."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from kbundle.bundle.format import Origin
from kbundle.bundle.reader import Bundle
from kbundle.bundle.writer import Contents
from kbundle.compiler.builder import Builder, EntryResult
from kbundle.compiler.jobs import Outcome, Unit
from kbundle.compiler.languages import BACKENDS
from kbundle.compiler.planning import BuildPlan, PlannedCandidate, with_table_types
from kbundle.model.candidates import Candidate
from kbundle.model.catalog import Family
from kbundle.model.code import Module, Variant
from kbundle.model.errors import listing
from kbundle.model.recipe import ParsedRecipe, Recipe
from kbundle.model.targets import Target
from kbundle.model.warning import split_warning, warning
from kbundle.providers.declared.freshness import fingerprint
from kbundle.providers.declared.grouping import built_groups
from kbundle.providers.provider import Built, Rejection, Task
from kbundle.system.versions import ABSENT

_Found = list[tuple[PlannedCandidate, EntryResult]]


def build_all(parsed: ParsedRecipe, task: Task) -> Built:
    builder = Builder(parsed, task.workers, task.progress)
    described = builder.describe_sources()
    whole = parsed.complete(described.info)
    recipe = whole.retargeted(tuple(task.targets)) if task.targets else whole
    plan = BuildPlan(recipe, place=builder.place)
    results = builder.compile(plan.entries())
    found = [(planned, results[planned.unit][planned.entry]) for planned in plan.candidates]
    outcomes = list({id(done.outcome): (p.unit, done.outcome) for p, done in found}.values())
    variants, modules = _variants(recipe, found)
    built = Counter(variant.candidate.kernel for variant in variants)
    groups = list(built_groups(recipe, described.info, built))
    grouped = {name for group in groups for name in group.names}
    apart = (name for name in recipe.kernels if name not in grouped)
    families = [Family(recipe.kernels[name].rules, built=built[name]) for name in apart]
    inputs = fingerprint(whole, builder.sources, [*outcomes, *described.outcomes])
    origin = Origin(toolchain_of(outcomes), described.info, inputs)
    notes = {*described.notes, *_notes_on_sources(outcomes), *_absent_folders(recipe)}
    failed = [
        Rejection.of(planned.candidate, planned.unit.target, message)
        for planned, done in found
        if (message := done.outcome.rejected.get(planned.entry)) is not None
    ]
    cached = sum(done.cached for _, done in found)
    ready = sum(planned.unit.program.language not in BACKENDS for planned in plan.candidates)
    contents = Contents(recipe.name, False, origin, families, variants, modules, groups=groups)
    counts = len(found) - cached, cached - ready, ready
    compiled = [item for item in found if builder.needs_compiler(item[0].unit)]
    return Built(contents, notes, failed, *counts, _all_rejected_error(recipe, compiled))


def build_compiled(parsed: ParsedRecipe, build: Bundle, task: Task) -> Built | None:
    """Build all but the ready machine code, and return that if `build` has the same, or else None.

    The compilers must be asked, since a build's fingerprint covers neither their versions nor the
    system's headers.
    """
    tables = {n: t for n, t in parsed.source_dependent.items() if t.program.language in BACKENDS}
    part = build_all(replace(parsed, source_dependent=tables), task)
    made = part.contents
    if any(made.origin.source_info[name] != build.origin.source_info[name] for name in tables):
        return None
    families = [*made.families, *(g.member(name) for g in made.groups for name in g.names)]
    if any(family != build.family(family.rules.name) for family in families):
        return None
    pairs = set()
    for new in made.variants:
        old = build.variant(new.candidate.kernel, new.target, new.ordinal)
        if not old or old.function != new.function:
            return None
        pairs.add((old.module, new.module))
    same = all(build.module(old) == made.modules[new] for old, new in pairs)
    return (
        part if same and made.origin.toolchain.items() <= build.origin.toolchain.items() else None
    )


def toolchain_of(outcomes: Iterable[tuple[Unit, Outcome]]) -> dict[str, str]:
    """Return the version of each tool that made these outcomes' modules."""
    used = (outcome.toolchain for _, outcome in outcomes if outcome.module)
    return {tool: version for tools in used for tool, version in tools.items() if version != ABSENT}


def _absent_folders(recipe: Recipe) -> Iterator[str]:
    for folder in {folder for program in recipe.programs.values() for folder in program.include}:
        if not (recipe.folder / folder).is_dir():
            yield warning(
                "include-missing",
                f"`include` lists {folder}, which is not a folder, so nothing is found there.",
            )


def _notes_on_sources(outcomes: list[tuple[Unit, Outcome]]) -> Iterator[str]:
    """Yield each note once, with the source files that it applies to."""
    sources = defaultdict(set)
    own = ((unit.program.source, outcome.note) for unit, outcome in outcomes if outcome.note)
    compiled = (item for item in outcomes if item[0].program.language in BACKENDS)
    for source, note in (*own, *_duplicated_variables(compiled)):
        sources[note].add(source)
    for note, paths in sources.items():
        label, text = split_warning(note)
        yield f"{label} {listing(sorted(paths), most=3)}: {text}".removeprefix(" ")


def _duplicated_variables(outcomes: Iterable[tuple[Unit, Outcome]]) -> Iterator[tuple[str, str]]:
    """Yield a source and a warning for each written variable that has several copies.

    Each set of macros, options and compiler makes a separate module of a source, with its own
    variables.
    """
    units: defaultdict[tuple[str, Target, str], set[Unit]] = defaultdict(set)
    written = set()
    for unit, outcome in outcomes:
        for variable in outcome.module.variables if outcome.module else ():
            units[key := (unit.program.source, unit.target, variable.name)].add(unit)
            if variable.written:
                written.add(key)
    for key in written:
        if (copies := len(units[key])) > 1:
            note = warning(
                "variable-duplicated",
                f"`{key[2]}` has {copies} copies, one for each set of macros and "
                "options, and what a kernel writes to one is not seen in the others. Make those "
                "parameters template arguments, or pass a pointer.",
            )
            yield key[0], note


def _variants(recipe: Recipe, found: _Found) -> tuple[list[Variant], list[Module]]:
    variants: list[Variant] = []
    modules: list[Module] = []
    numbers: dict[int, int] = {}
    for planned, done in found:
        module, function = done.outcome.module, done.outcome.functions.get(planned.entry)
        if module and function:
            function = with_table_types(recipe, planned.candidate, function)
            if id(module) not in numbers:
                numbers[id(module)] = len(modules)
                modules.append(module)
            target, number = planned.unit.target, numbers[id(module)]
            variants.append(Variant(planned.candidate, planned.ordinal, target, function, number))
    return variants, modules


def _all_rejected_error(recipe: Recipe, found: _Found) -> str | None:
    """Return an error that lists the combinations of `params` with no candidate left, or None."""
    served: dict[tuple[str, int, Target], bool] = {}
    for planned, done in found:
        rules = recipe.kernels[planned.candidate.kernel].rules
        key = rules.name, rules.combination(planned.ordinal), planned.unit.target
        served[key] = served.get(key, False) or planned.entry in done.outcome.functions
    emptied = [
        f"{Candidate(name, recipe.kernels[name].rules.params.values(combination))} for {target}"
        for (name, combination, target), any_left in served.items()
        if not any_left
    ]
    # If nothing of a kernel compiles, its parameters are not to blame.
    partly = {name for (name, _, _), any_left in served.items() if any_left}
    wholly_rejected = {name for name, _, _ in served} - partly
    other_fix = "" if wholly_rejected else ", or rule those parameters out with `where`"
    cause = f"The compiler rejected every candidate of {listing(emptied, most=6)}."
    return f"{cause}\nFix what the messages name{other_fix}." if emptied else None
