"""`build`: compiles every candidate into the all-candidates bundle."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from kbundle.bundle.format import Origin
from kbundle.bundle.writer import Contents, write_bundle
from kbundle.compiler.backend import ABSENT
from kbundle.compiler.builder import Builder, EntryResult
from kbundle.compiler.jobs import Outcome, Unit
from kbundle.compiler.languages import BACKENDS
from kbundle.compiler.planning import BuildPlan, PlannedCandidate, fitted
from kbundle.compiler.pool import Pool, Workers, usable_cores
from kbundle.model.candidates import Candidate, Value
from kbundle.model.catalog import Family
from kbundle.model.code import Module, Variant
from kbundle.model.errors import listing
from kbundle.model.recipe import ParsedRecipe, Recipe
from kbundle.model.targets import Target
from kbundle.pipeline.captured.compiling import Compiled, compile_demand
from kbundle.pipeline.captured.selecting import demand_so_far
from kbundle.pipeline.freshness import fingerprint
from kbundle.pipeline.project import Project
from kbundle.system.files import replacing
from kbundle.system.progress import Progress


@dataclass(frozen=True)
class Rejection:
    kernel: str
    params: Mapping[str, Value]
    hash: str
    target: Target
    message: str


@dataclass(frozen=True)
class BuildReport:
    """Counts are of candidates for each target. A rejection counts as compiled, or as cached."""

    candidates: int
    compiled: int
    cached: int
    failed: list[Rejection]
    targets: list[Target]
    cubin_bytes: int
    bundle: Path | None
    notes: list[str]
    error: str | None = None
    ready: int = 0
    """Those that came as machine code, and so are neither compiled nor cached."""


def build(
    parsed: ParsedRecipe,
    *,
    targets: Sequence[Target] = (),
    strict: bool = False,
    workers: Callable[[], Workers] = Pool,
    progress: Progress | None = None,
) -> BuildReport:
    with closing(workers()) as pool:
        builder = Builder(parsed, pool, progress)
        described = builder.describe_sources(parsed.source_dependent)
        declared = parsed.complete(described.info)
        recipe = declared.retargeted(tuple(sorted(set(targets)))) if targets else declared
        plan = BuildPlan(recipe, place=builder.place)
        results = builder.compile(plan.entries())
        captured = _captured(declared, targets, pool, progress) if declared.capture else None
        builder.tidy()

    found = [(planned, results[planned.unit][planned.entry]) for planned in plan.candidates]
    outcomes = list({id(done.outcome): (p.unit, done.outcome) for p, done in found}.values())
    variants, modules = _variants(recipe, found, captured.modules if captured else [])
    failed = [
        Rejection(p.candidate.kernel, p.candidate.params, p.candidate.hash, p.unit.target, message)
        for p, done in found
        if (message := done.outcome.rejected.get(p.entry)) is not None
    ]
    also = captured.results if captured else {}
    failed += [
        Rejection(candidate.kernel, candidate.params, candidate.hash, wanted.target, message)
        for wanted, done in also.items()
        for candidate in [wanted.specialization.candidate]
        for message in done.outcome.rejected.values()
    ]
    if not (error := _build_error(recipe, found, len(failed) if strict else 0)):
        inputs = fingerprint(declared, builder.sources, [*outcomes, *described.outcomes])
        origin = Origin(
            toolchain_of(outcomes) | (captured.toolchain if captured else {}),
            described.info,
            inputs,
        )
        built = Counter(variant.candidate.kernel for variant in variants)
        families = [Family(spec.rules, built=built[name]) for name, spec in recipe.kernels.items()]
        capture = captured.capture if captured else None
        contents = Contents(recipe.name, False, origin, families, variants, modules, (), capture)
        with replacing(recipe.build_path) as file:
            write_bundle(file, contents, usable_cores())
    everything = [*(done for _, done in found), *also.values()]
    cached = sum(done.cached for done in everything)
    ready = sum(planned.unit.program.language not in BACKENDS for planned in plan.candidates)
    notes = {f"{unit.program.source}: {o.note}" for unit, o in outcomes if o.note}
    notes.update(described.notes, _split_variables(outcomes), _absent_folders(recipe))
    if captured and not also:
        notes.add(
            "Captured kernels are known only from a trace of today's program. Run `kbundle replay`."
        )
    return BuildReport(
        candidates=len(everything),
        compiled=len(everything) - cached,
        cached=cached - ready,
        failed=failed,
        targets=list(recipe.targets),
        cubin_bytes=sum(len(module.image) for module in modules),
        bundle=None if error else recipe.build_path,
        notes=sorted(notes),
        error=error,
        ready=ready,
    )


def toolchain_of(outcomes: Iterable[tuple[Unit, Outcome]]) -> dict[str, str]:
    """The tools that made these outcomes' modules."""
    used = (outcome.toolchain for _, outcome in outcomes if outcome.module)
    return {tool: version for tools in used for tool, version in tools.items() if version != ABSENT}


def _absent_folders(recipe: Recipe) -> Iterator[str]:
    for folder in {folder for program in recipe.programs.values() for folder in program.include}:
        if not (recipe.folder / folder).is_dir():
            yield f"`include` lists {folder}, which is no folder, so nothing is found there."


def _split_variables(outcomes: Iterable[tuple[Unit, Outcome]]) -> Iterator[str]:
    """Macros, options and compilers each make another module of a source, with its own state."""
    units: defaultdict[tuple[str, Target, str], set[Unit]] = defaultdict(set)
    written = set()
    for unit, outcome in outcomes:
        for variable in outcome.module.variables if outcome.module else ():
            units[key := (unit.program.source, unit.target, variable.name)].add(unit)
            if variable.written:
                written.add(key)
    for key in written:
        if (copies := len(units[key])) > 1:
            yield (
                f"{key[0]}: `{key[2]}` has {copies} copies, one for each set of macros and "
                "options, and what a kernel writes to one is not seen in the others. Make those "
                "parameters template arguments, or pass a pointer."
            )


def _captured(
    recipe: Recipe, targets: Sequence[Target], workers: Workers, progress: Progress | None
) -> Compiled:
    demand = demand_so_far(Project.unbuilt(recipe))
    for wanted in list(demand.needs):
        if targets and wanted.target.sm not in {target.sm for target in targets}:
            del demand.needs[wanted]
    return compile_demand(demand, workers, progress)


def _variants(
    recipe: Recipe, found: list[tuple[PlannedCandidate, EntryResult]], others: list[Module]
) -> tuple[list[Variant], list[Module]]:
    """The modules are numbered after the `others`."""
    variants: list[Variant] = []
    modules = others.copy()
    numbers: dict[int, int] = {}
    for planned, done in found:
        module, function = done.outcome.module, done.outcome.functions.get(planned.entry)
        if module and function:
            function = fitted(recipe, planned.candidate, function)
            if id(module) not in numbers:
                numbers[id(module)] = len(modules)
                modules.append(module)
            target, number = planned.unit.target, numbers[id(module)]
            variants.append(Variant(planned.candidate, planned.ordinal, target, function, number))
    return variants, modules


def _build_error(
    recipe: Recipe, found: list[tuple[PlannedCandidate, EntryResult]], forbidden: int
) -> str | None:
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
    if emptied:
        # If nothing of a kernel compiles, its parameters are not to blame.
        partly = {name for (name, _, _), any_left in served.items() if any_left}
        hopeless = {name for name, _, _ in served} - partly
        other_fix = "" if hopeless else ", or rule those parameters out with `where`"
        return (
            f"The compiler rejected every candidate of {listing(emptied, most=6)}.\n"
            f"Fix what the messages name{other_fix}."
        )
    if forbidden:
        return (
            f"The compiler rejected {forbidden} of the candidates, which --strict forbids.\n"
            "Fix the source, or rule them out with `where`."
        )
    return None
