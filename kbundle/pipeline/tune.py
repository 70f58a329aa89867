"""`tune`: runs the workloads on a GPU with a race at each new bucket, restarting after faults."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kbundle.model.candidates import describe
from kbundle.model.errors import NoDriverError
from kbundle.model.recipe import ParsedRecipe, Workload
from kbundle.model.warning import warning
from kbundle.pipeline import running, workloads
from kbundle.pipeline.project import Project
from kbundle.runtime.devices import driver
from kbundle.system.progress import SILENT, Progress
from kbundle.tuning import quarantine
from kbundle.tuning.limits import Limits
from kbundle.tuning.records import Result, read_results
from kbundle.tuning.tuner import EVENTS, Settings


@dataclass
class TuneReport:
    tuning: Path
    results: list[Result] = field(default_factory=list)
    """The races of this run."""
    kept: int = 0
    """Results that were in the file already, and were left as they were."""
    restarts: int = 0
    notes: list[str] = field(default_factory=list)
    error: str | None = None


def require_gpu() -> None:
    try:
        driver.gpus()
    except NoDriverError as error:
        raise NoDriverError(
            f"Tuning needs a GPU, and nothing was written. {error.cause}",
            "Run this on a machine that has a GPU, or see `kbundle doctor` if this one has. Until "
            "they are tuned, buckets take the first valid candidate.",
        ) from None


def tune(
    recipe: ParsedRecipe,
    *,
    names: Sequence[str] = (),
    command: Sequence[str] = (),
    limits: Limits | None = None,
    retune: bool = False,
    progress: Progress = SILENT,
) -> TuneReport:
    require_gpu()
    chosen = workloads.select(recipe, names, command, "tune")
    project = Project.built(recipe, retuning=True)
    earlier = {result.key for result in project.tuning.usable}
    settings = Settings.of(recipe)
    settings = replace(settings, limits=limits or Limits(), redo=tuple(earlier) if retune else ())
    if retune:
        shutil.rmtree(recipe.work_folder / quarantine.FOLDER, ignore_errors=True)
    report = TuneReport(recipe.tuning_path)
    progress.begin("Tuning", len(chosen))
    for workload in chosen:
        if error := _run_to_the_end(project, workload, settings, report, progress):
            report.error = error
            break
        progress.advance()
    report.kept = len(earlier - {result.key for result in report.results})
    report.notes += project.judge(read_results(recipe.tuning_path)).remarks()
    return report


def _run_to_the_end(
    project: Project, workload: Workload, settings: Settings, report: TuneReport, progress: Progress
) -> str | None:
    """Run a workload, restart it whenever a candidate breaks the GPU, and return any error.

    Each restart has one more candidate in quarantine, so the loop ends.
    """
    while True:
        redo = set(settings.redo) - {result.key for result in report.results}
        description = replace(settings, redo=tuple(redo)).to_json()
        watcher = _Watcher(settings.limits, report, progress)
        run = running.run(
            project, workload, "tune", None, progress, tuning=description, supervise=watcher.poll
        )
        if not watcher.poisoned:
            break
        report.restarts += 1
        progress.log(f"Restarting workload {workload.name} without it.")
    saved = "\nFinished races are saved, and `kbundle tune` resumes after them."
    return f"{run.failure}{saved}" if run.failure else None


class _Watcher:
    """Follows the events that one run of a workload appends."""

    def __init__(self, limits: Limits, report: TuneReport, progress: Progress) -> None:
        self._limits, self._report, self._progress = limits, report, progress
        self._position = self._races = 0
        self.poisoned = False

    def poll(self, folder: Path) -> float | None:
        if (path := folder / EVENTS).exists():
            with path.open("rb") as file:
                file.seek(self._position)
                for line in filter(lambda line: line.endswith(b"\n"), file):
                    self._position += len(line)
                    self._handle(json.loads(line))
        # Time spent racing is not the workload's own.
        return (
            None if self.poisoned else self._races * (self._limits.budget + self._limits.patience)
        )

    def _handle(self, event: dict[str, Any]) -> None:
        kind, subject, text = event["event"], event["subject"], event["text"]
        if kind == "begun":
            self._races += 1
            self._progress.log(f"Racing {subject}: {text}")
        elif kind == "status":
            self._progress.status(text)
        elif kind == "won":
            result = Result.from_json(event["result"])
            # Two processes of a workload may have raced one bucket, and the file keeps the later.
            others = [other for other in self._report.results if other.key != result.key]
            self._report.results = [*others, result]
            winner = result.winner
            self._progress.log(f"  {describe(winner.tune)} wins at {winner.time_us:.1f} us")
            self._progress.status("")
        elif kind == "poisoned":
            self.poisoned = True
            self._progress.log(f"  {text}")
        elif (note := warning(event["name"], f"{subject}: {text}")) not in self._report.notes:
            self._report.notes.append(note)
