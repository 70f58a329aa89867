"""`ship`: every stage in turn, stopping at the first that fails."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kbundle.compiler.languages import BACKENDS
from kbundle.compiler.pool import Workers
from kbundle.model.recipe import ParsedRecipe
from kbundle.pipeline.build import Build, BuildReport
from kbundle.pipeline.check import CheckReport, check
from kbundle.pipeline.project import Project
from kbundle.pipeline.prune import PruneReport, prune
from kbundle.pipeline.replay import ReplayReport, replay
from kbundle.providers.provider import Task
from kbundle.system.progress import SILENT, Progress
from kbundle.tuning.limits import Limits

if TYPE_CHECKING:
    from kbundle.pipeline.tune import TuneReport


@dataclass
class ShipReport:
    build: BuildReport
    tune: "TuneReport | None" = None
    replay: ReplayReport | None = None
    prune: PruneReport | None = None
    check: CheckReport | None = None
    error: str | None = None


def ship(
    recipe: ParsedRecipe,
    *,
    strict: bool = False,
    tuning: Limits | None = None,
    on_device: bool = False,
    writes: Sequence[str] = (),
    tolerate: Sequence[str] = (),
    require_tuned: bool = False,
    workers: Workers,
    progress: Progress = SILENT,
) -> ShipReport:
    if tuning:
        from kbundle.pipeline.tune import require_gpu

        require_gpu()
    task, providers = Task(workers, progress), Project(recipe).providers
    build = Build(recipe, task, strict)
    report = ShipReport(build.add(provider for provider in providers if provider.builds_first))
    report.error = report.build.error
    if tuning and not report.error:
        from kbundle.pipeline.tune import tune

        report.tune = tune(recipe, limits=tuning, progress=progress)
        report.error = report.tune.error
    if recipe.workloads and not report.error:
        # Even after a build from the cache, `prune` may have to compile what the replay finds.
        for language in {program.language for program in recipe.programs.values()} & {*BACKENDS}:
            workers.warm_up(language)
        report.replay = replay(
            recipe,
            on_device=on_device,
            writes=writes,
            tolerate=tolerate,
            progress=progress,
            fresh=task.fresh,
        )
    if not report.error:
        report.build = build.add(provider for provider in providers if not provider.builds_first)
        report.error = report.build.error
    if not report.error:
        report.prune = prune(
            recipe, require_tuned=require_tuned, workers=workers, progress=progress
        )
        report.error = report.prune.error
    if recipe.workloads and not report.error:
        # Any host code in it is what the workloads have just made, so they need not make it again.
        report.check = check(
            recipe,
            on_device=on_device,
            writes=writes,
            tolerate=tolerate,
            host_code=True,
            retraces=False,
            progress=progress,
        )
        report.error = report.check.error
    return report
