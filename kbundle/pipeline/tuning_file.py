"""Changes to `tuning.json` that need no GPU: merging, importing and cleaning."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kbundle.model.errors import UsageError, listing, suggestion
from kbundle.model.recipe import ParsedRecipe
from kbundle.model.warning import warning
from kbundle.pipeline.project import Project
from kbundle.tuning.kernel_tuner import Import, best_of
from kbundle.tuning.records import Result, read_results, update_results


@dataclass(frozen=True)
class TuningFileReport:
    tuning: Path
    results: list[Result]
    """The results that were added or replaced."""
    removed: int = 0
    notes: list[str] = field(default_factory=list)


def merge(recipe: ParsedRecipe, files: Sequence[Path]) -> TuningFileReport:
    """Add the results of other tuning files. For one device and bucket, the last file wins.

    Results that today's recipe cannot use are left out, or an old copy would undo a fix.
    """
    results = [result for file in files for result in read_results(file, required=True)]
    tuning = Project(recipe).judge(results)
    report = _add(recipe, list({result.key: result for result in tuning.usable}.values()))
    if unusable := tuning.gone + tuning.rebucketed:
        subjects = listing(dict.fromkeys(result.subject for result in unusable), most=3)
        text = f"Left out {subjects}: the recipe lacks the winner, or has another `tune_by`."
        report.notes.append(warning("not-merged", text))
    return report


def import_winner(recipe: ParsedRecipe, request: Import) -> TuningFileReport:
    kernels = {name: rules for p in Project(recipe).providers for name, rules in p.rules().items()}
    if (name := request.kernel) not in kernels:
        raise UsageError(f"--kernel: the recipe has no {name!r}.", suggestion(name, kernels))
    result, faster = best_of(request, kernels[name], recipe.devices)
    report = _add(recipe, [result])
    if faster:
        text = f"{faster} was faster still, but is not a candidate of {name}."
        report.notes.append(warning("faster-config", text))
    return report


def clean(recipe: ParsedRecipe) -> TuningFileReport:
    """Drop the results that today's recipe cannot use."""
    project, results = Project(recipe), read_results(recipe.tuning_path)
    abandoned = {key for provider in project.providers for key in provider.abandoned()}

    def kept(results: list[Result]) -> list[Result]:
        return [result for result in project.judge(results).usable if result.key not in abandoned]

    if removed := len(results) - len(kept(results)):
        update_results(recipe.tuning_path, recipe.work_folder, kept)
    return TuningFileReport(recipe.tuning_path, [], removed)


def _add(recipe: ParsedRecipe, results: list[Result]) -> TuningFileReport:
    present = {result.key: result for result in read_results(recipe.tuning_path)}
    if new := [result for result in results if present.get(result.key) != result]:
        update_results(recipe.tuning_path, recipe.work_folder, lambda old: [*old, *new])
    return TuningFileReport(recipe.tuning_path, new)
