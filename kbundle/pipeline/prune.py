"""`prune`: writes the bundle of just the candidates that are needed.

They are compiled again without their batch siblings, in modules that depend only on what is kept.
So no other kernel's code ships, and neither the cache nor `-j` can change a byte. Only ready
machine code ships as it came.
"""

import io
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import zstandard

import kbundle
from kbundle.bundle.format import MAGIC, Origin
from kbundle.bundle.reader import Bundle
from kbundle.bundle.writer import Contents, write_bundle
from kbundle.compiler.batching import can_split
from kbundle.compiler.builder import Builder
from kbundle.compiler.jobs import Outcome, Unit
from kbundle.compiler.planning import Place, fitted
from kbundle.compiler.pool import Pool, Workers, usable_cores
from kbundle.model.candidates import Bucket
from kbundle.model.captured import Capture, CaptureSettings
from kbundle.model.catalog import Family
from kbundle.model.code import Variant
from kbundle.model.errors import BundleError, CompileError, StaleError, UsageError, listing
from kbundle.model.recipe import ParsedRecipe
from kbundle.pipeline import gates
from kbundle.pipeline.build import toolchain_of
from kbundle.pipeline.captured.compiling import Compiled, compile_demand
from kbundle.pipeline.freshness import fingerprint
from kbundle.pipeline.project import Project
from kbundle.pipeline.selection import Selection, select
from kbundle.system.files import write_file
from kbundle.system.progress import Progress

MAX_MODULE_ENTRIES = 32
"""Larger modules compress better, and smaller ones make the first call quicker."""


@dataclass(frozen=True)
class PruneReport:
    bundle: Path
    candidates: int
    built: int
    modules: int
    bytes: int
    cubin_bytes: int
    untuned: list[gates.BucketName]
    stale: list[gates.BucketName]
    notes: list[str]
    error: str | None = None
    """Set when a gate failed, in which case nothing was written."""


def prune(
    recipe: ParsedRecipe,
    *,
    traces: Sequence[Path] = (),
    output: Path | None = None,
    require_tuned: bool = False,
    workers: Callable[[], Workers] = Pool,
    progress: Progress | None = None,
) -> PruneReport:
    output = output or recipe.output
    previous = _previous(recipe, output)
    project = Project.built(recipe)
    _require_every_target(project)
    selection = select(project, traces)
    with closing(workers()) as pool:
        builder = Builder(recipe, pool, progress)
        groups = _groups(project, selection, builder.place)
        outcomes = builder.compile_alone([(unit, _symbols(members)) for unit, members in groups])
        demand = selection.captured
        captured = compile_demand(demand, pool, progress) if demand else None
        builder.tidy()

    inputs = fingerprint(
        project.recipe, builder.sources, zip((u for u, _ in groups), outcomes, strict=True)
    )
    contents = _contents(project, selection, groups, outcomes, captured)
    contents = replace(contents, origin=replace(contents.origin, inputs=inputs))
    file = io.BytesIO()
    size = write_bundle(file, contents, usable_cores())
    untuned, stale = gates.untuned(project, selection), gates.stale(project, [*contents.variants])
    stale += gates.stale_captured(project, captured) if captured else []
    error = gates.size_verdict(recipe, Bundle(file.getvalue()), previous)
    if require_tuned:
        error = error or gates.tuning_verdict(untuned, stale)
    if not error:
        write_file(output, file.getvalue())
    capture = contents.capture or Capture(CaptureSettings())
    captured_notes = captured.notes if captured else []
    return PruneReport(
        bundle=output,
        candidates=len(contents.variants) + len(capture.variants),
        built=sum(f.built for f in contents.families) + sum(k.built for k in capture.kernels),
        modules=len(contents.modules),
        bytes=size,
        cubin_bytes=sum(len(module.image) for module in contents.modules),
        untuned=untuned,
        stale=stale,
        notes=[*_notes(project, selection), *_unlaunched(groups, outcomes), *captured_notes],
        error=error,
    )


_Members = Mapping[str, list[Variant]]
"""The candidates of one module, by entry. Two kernels of a recipe may share an entry."""


def _previous(recipe: ParsedRecipe, output: Path) -> Bundle | None:
    if not output.exists():
        return None
    if output.resolve() == recipe.build_path.resolve():
        raise UsageError(f"{output} is the build that is being pruned. Choose another output.")
    try:
        return Bundle(output)
    except BundleError:
        if output.is_file():
            with output.open("rb") as file:
                if MAGIC.startswith(file.read(len(MAGIC))):
                    return None
    raise UsageError(f"{output} exists and is not a bundle. Remove it, or choose another output.")


def _require_every_target(project: Project) -> None:
    for name, spec in project.recipe.kernels.items():
        if (built := project.families[name].rules.targets) != spec.rules.targets:
            raise StaleError(
                f"{project.recipe.build_path} has {name} for [{listing(map(str, built))}] and the "
                f"recipe wants [{listing(map(str, spec.rules.targets))}]. "
                "Run `kbundle build` without --target, then `kbundle replay`."
            )


def _groups(project: Project, selection: Selection, place: Place) -> list[tuple[Unit, _Members]]:
    units: dict[Unit, dict[str, list[Variant]]] = {}
    for (name, target, ordinal), reasons in sorted(selection.kept.items()):
        variant = project.bundle.variant(name, target, ordinal)
        assert variant is not None
        found = place(project.recipe.kernels[name], variant.candidate.params, target)
        assert found is not None
        unit, entry = found
        kept = replace(variant, kept_by=tuple(sorted(reasons)))
        units.setdefault(unit, {}).setdefault(entry, []).append(kept)
    groups: list[tuple[Unit, _Members]] = []
    # Sorting is stable, so modules that resemble each other end up next to each other.
    for unit, members in sorted(units.items(), key=lambda i: (i[0].program.source, i[0].target)):
        entries = list(members)
        whole = len(entries) <= MAX_MODULE_ENTRIES or not can_split(entries)
        if whole or project.bundle.module(members[entries[0]][0].module).stateful:
            groups.append((unit, members))
            continue
        for start in range(0, len(entries), MAX_MODULE_ENTRIES):
            groups.append(
                (unit, {e: members[e] for e in entries[start : start + MAX_MODULE_ENTRIES]})
            )
    return groups


def _symbols(members: _Members) -> dict[str, str]:
    return {entry: variants[0].function.symbol for entry, variants in members.items()}


def _contents(
    project: Project,
    selection: Selection,
    groups: list[tuple[Unit, _Members]],
    outcomes: list[Outcome],
    captured: Compiled | None,
) -> Contents:
    units = [unit for unit, _ in groups]
    toolchain = toolchain_of(zip(units, outcomes, strict=True))
    for tool, version in toolchain.items():
        if (built := project.bundle.origin.toolchain.get(tool, "none")) != version:
            raise StaleError(
                f"{project.recipe.build_path} was built with {tool} {built}, and this machine has "
                f"{version}. Install that one, or run `kbundle build` and `kbundle replay` here."
            )
    variants, modules, kinds = [], [], []
    numbers: dict[int, int] = {}
    if captured:
        modules, kinds = captured.modules.copy(), captured.kinds.copy()
        toolchain |= captured.toolchain
    for (unit, members), outcome in zip(groups, outcomes, strict=True):
        for entry, message in outcome.rejected.items():
            raise CompileError(f"{unit.program.source}: {entry} no longer compiles:\n{message}")
        assert outcome.module is not None
        number = numbers.setdefault(id(outcome.module), len(modules))
        for entry, candidates in members.items():
            for old in candidates:
                function = fitted(project.recipe, old.candidate, outcome.functions[entry])
                variants.append(replace(old, function=function, module=number))
        if number == len(modules):
            modules.append(outcome.module)
            kinds.append(project.recipe.kernels[variants[-1].candidate.kernel].program.source)
    recorded: dict[str, set[tuple[int, Bucket]]] = {}
    for use in selection.uses:
        recorded.setdefault(use.kernel, set()).add((use.combination, use.bucket))
    families: list[Family] = [
        replace(
            family,
            recorded=frozenset(recorded.get(name, ())),
            exemptions=selection.exemptions[name],
        )
        for name, family in project.families.items()
    ]
    toolchain |= {
        "kbundle": kbundle.__version__,
        "zstd": ".".join(map(str, zstandard.ZSTD_VERSION)),
    }
    origin = Origin(toolchain, project.bundle.origin.source_info)
    capture = captured.capture if captured else None
    # Not a miss log's device: that has the calls which happened to miss, and no whole workload.
    devices = frozenset(trace.device for trace in selection.traces.values() if trace.captured)
    name = project.recipe.name
    return Contents(name, True, origin, families, variants, modules, kinds, capture, devices)


def _unlaunched(groups: list[tuple[Unit, _Members]], outcomes: list[Outcome]) -> list[str]:
    """A module has more kernels than were asked for only if it is ready code."""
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


def _notes(project: Project, selection: Selection) -> list[str]:
    shipped = {name for name, _, _ in selection.kept}
    notes = sorted(selection.notes)
    if unused := sorted(project.families.keys() - shipped):
        notes.append(f"No workload launches {listing(unused)}, so none of that is shipped.")
    if dynamic := [
        name for name in sorted(shipped) if project.families[name].rules.shape_dependent
    ]:
        notes.append(
            f"`where` reads arguments of {listing(dynamic)}, so a shape that no workload had may "
            "find no candidate. Cover the range with `warm` in a workload."
        )
    if zeros := sorted({trace.workload for trace in selection.traces.values() if trace.zeros}):
        notes.append(f"Workload {listing(zeros)} read zeros in place of results.")
    if ignored := sorted({result.kernel for result in project.tuning.rebucketed}):
        notes.append(
            f"tuning.json has winners of {listing(ignored)} under another `tune_by`. They are not "
            "used: run `kbundle tune`, and drop them with `kbundle tune --clean`."
        )
    return notes
