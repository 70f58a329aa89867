"""`ship`: every stage in turn, stopping at the first that fails."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from kbundle.compiler.languages import BACKENDS
from kbundle.compiler.pool import Borrowed, Pool, Workers
from kbundle.model.recipe import ParsedRecipe
from kbundle.pipeline.build import BuildReport, build
from kbundle.pipeline.check import CheckReport, check
from kbundle.pipeline.prune import PruneReport, prune
from kbundle.pipeline.replay import ReplayReport, replay
from kbundle.system.progress import Progress
from kbundle.tuning.limits import Limits

if TYPE_CHECKING:
    from kbundle.pipeline.tune import TuneReport

_NOTHING_BUILT = BuildReport(0, 0, 0, [], [], 0, None, [])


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
    require_tuned: bool = False,
    workers: Callable[[], Workers] = Pool,
    progress: Progress | None = None,
) -> ShipReport:
    if tuning:
        from kbundle.pipeline.tune import require_gpu

        require_gpu()
    with closing(workers()) as pool:
        return _stages(recipe, strict, tuning, on_device, require_tuned, pool, progress)


def _stages(
    recipe: ParsedRecipe,
    strict: bool,
    tuning: Limits | None,
    on_device: bool,
    require_tuned: bool,
    pool: Workers,
    progress: Progress | None,
) -> ShipReport:
    workers = partial(Borrowed, pool)
    compile_all = partial(build, recipe, strict=strict, workers=workers, progress=progress)
    report = ShipReport(compile_all() if recipe.declares_kernels else _NOTHING_BUILT)
    report.error = report.build.error
    if tuning and not report.error:
        from kbundle.pipeline.tune import tune

        report.tune = tune(recipe, limits=tuning, progress=progress)
        report.error = report.tune.error
    if recipe.workloads and not report.error:
        # Even after a build from the cache, `prune` may have to compile what the replay finds.
        for language in {program.language for program in recipe.programs.values()} & {*BACKENDS}:
            pool.warm_up(language)
        report.replay = replay(recipe, on_device=on_device, progress=progress)
    if recipe.capture and not report.error:
        # Only now are the captured kernels known. What earlier steps compiled is in the cache.
        earlier = report.build.compiled + (report.replay.compiled if report.replay else 0)
        built = compile_all()
        made = built.compiled + built.cached
        compiled = min(built.compiled + earlier, made)
        report.build = replace(built, compiled=compiled, cached=made - compiled)
        report.error = built.error
    if not report.error:
        report.prune = prune(
            recipe, require_tuned=require_tuned, workers=workers, progress=progress
        )
        report.error = report.prune.error
    if recipe.workloads and not report.error:
        report.check = check(recipe, on_device=on_device, progress=progress)
        report.error = report.check.error
    return report
