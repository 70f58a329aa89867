"""Changes to `tuning.json` that need no GPU: merging, importing and cleaning."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kbundle.model.errors import UsageError, suggestion
from kbundle.model.recipe import Recipe
from kbundle.model.rules import Rules
from kbundle.pipeline.project import Project
from kbundle.tuning.kernel_tuner import Import, best_of
from kbundle.tuning.records import Result, Tuning, read_results, update_results


@dataclass(frozen=True)
class TuningFileReport:
    tuning: Path
    results: list[Result]
    """Those that were added or replaced."""
    removed: int = 0


def merge(recipe: Recipe, files: Sequence[Path]) -> TuningFileReport:
    """Where several have a result for the same device and bucket, the last one named wins."""
    results = [result for file in files for result in read_results(file, required=True)]
    return _add(recipe, list({result.key: result for result in results}.values()))


def import_winner(recipe: Recipe, request: Import) -> TuningFileReport:
    kernels = _rules(recipe)
    if (name := request.kernel) not in kernels:
        raise UsageError(f"--kernel: the recipe has no {name!r}. {suggestion(name, kernels)}")
    return _add(recipe, [best_of(request, kernels[name], recipe.devices)])


def clean(recipe: Recipe) -> TuningFileReport:
    """Drop the results that today's recipe cannot use."""
    kernels, results = _rules(recipe), read_results(recipe.tuning_path)
    if removed := len(results) - len(Tuning.of(results, kernels).usable):
        update_results(
            recipe.tuning_path, recipe.work_folder, lambda old: Tuning.of(old, kernels).usable
        )
    return TuningFileReport(recipe.tuning_path, [], removed)


def _add(recipe: Recipe, results: list[Result]) -> TuningFileReport:
    update_results(recipe.tuning_path, recipe.work_folder, lambda old: [*old, *results])
    return TuningFileReport(recipe.tuning_path, results)


def _rules(recipe: Recipe) -> Mapping[str, Rules]:
    complete = Project.built(recipe, retuning=True).recipe if recipe.pending else recipe
    return {name: spec.rules for name, spec in complete.kernels.items()}
