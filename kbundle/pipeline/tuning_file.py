"""Changes to `tuning.json` that need no GPU: merging, importing and cleaning."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kbundle.model.errors import UsageError, listing, suggestion
from kbundle.model.recipe import ParsedRecipe
from kbundle.model.rules import Rules
from kbundle.pipeline.project import Project
from kbundle.recording.traces import Trace
from kbundle.tuning.kernel_tuner import Import, best_of
from kbundle.tuning.records import Result, Tuning, read_results, update_results


@dataclass(frozen=True)
class TuningFileReport:
    tuning: Path
    results: list[Result]
    """Those that were added or replaced."""
    removed: int = 0
    notes: list[str] = field(default_factory=list)


def merge(recipe: ParsedRecipe, files: Sequence[Path]) -> TuningFileReport:
    """Where several have a result for the same device and bucket, the last one named wins.

    Results that today's recipe cannot use stay out, or an old copy of the file would undo a fix.
    """
    results = [result for file in files for result in read_results(file, required=True)]
    tuning = Tuning.of(results, _rules(recipe), recipe.capture)
    report = _add(recipe, list({result.key: result for result in tuning.usable}.values()))
    if unusable := tuning.gone + tuning.rebucketed:
        subjects = listing(dict.fromkeys(result.subject for result in unusable), most=3)
        report.notes.append(
            f"Left out {subjects}: the recipe lacks the winner, or has another `tune_by`."
        )
    return report


def import_winner(recipe: ParsedRecipe, request: Import) -> TuningFileReport:
    kernels = _rules(recipe)
    if (name := request.kernel) not in kernels:
        raise UsageError(f"--kernel: the recipe has no {name!r}. {suggestion(name, kernels)}")
    result, faster = best_of(request, kernels[name], recipe.devices)
    report = _add(recipe, [result])
    if faster:
        report.notes.append(f"{faster} was faster still, but is not a candidate of {name}.")
    return report


def clean(recipe: ParsedRecipe) -> TuningFileReport:
    """Drop the results that today's recipe cannot use."""
    kernels, results = _rules(recipe), read_results(recipe.tuning_path)
    is_unused = _unused_by_traces(recipe)

    def kept(results: list[Result]) -> list[Result]:
        usable = Tuning.of(results, kernels, recipe.capture).usable
        return [result for result in usable if not is_unused(result)]

    if removed := len(results) - len(kept(results)):
        update_results(recipe.tuning_path, recipe.work_folder, kept)
    return TuningFileReport(recipe.tuning_path, [], removed)


def _unused_by_traces(recipe: ParsedRecipe) -> Callable[[Result], bool]:
    """Only a trace of every workload on a device shows that a captured kernel is gone from it."""
    workloads, kernels = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
    for trace in map(Trace.read, recipe.trace_folder.glob("*.json") if recipe.capture else ()):
        if trace.captured:
            workloads[trace.device.name].add(trace.workload)
            kernels[trace.device.name] |= {d.key.kernel for d in trace.captured.decisions}
    known = {device for device, names in workloads.items() if names >= recipe.workloads.keys()}
    return lambda result: (
        bool(result.source)
        and result.device.name in known
        and result.kernel not in kernels[result.device.name]
    )


def _add(recipe: ParsedRecipe, results: list[Result]) -> TuningFileReport:
    present = {result.key: result for result in read_results(recipe.tuning_path)}
    if new := [result for result in results if present.get(result.key) != result]:
        update_results(recipe.tuning_path, recipe.work_folder, lambda old: [*old, *new])
    return TuningFileReport(recipe.tuning_path, new)


def _rules(recipe: ParsedRecipe) -> Mapping[str, Rules]:
    """Needs a build only if some kernel's rules depend on its source."""
    if recipe.source_dependent:
        kernels = Project.built(recipe, retuning=True).recipe.kernels
    else:
        kernels = recipe.self_contained
    return {name: spec.rules for name, spec in kernels.items()}
