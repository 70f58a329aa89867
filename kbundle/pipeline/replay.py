"""`replay`: runs workloads under the recorder, and writes a trace for each one and device."""

import glob
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kbundle.model.devices import Profile
from kbundle.model.encoding import digest
from kbundle.model.errors import RecordError
from kbundle.model.recipe import ParsedRecipe, RecipeBase, Workload
from kbundle.pipeline import remarks, workloads
from kbundle.pipeline.project import Project
from kbundle.pipeline.running import Run
from kbundle.recording import artifacts
from kbundle.recording.journal import of_kind
from kbundle.recording.traces import Trace
from kbundle.recording.uses import uses_by_device
from kbundle.system.progress import SILENT, Progress


@dataclass(frozen=True)
class Replayed:
    workload: str
    device: str
    launches: int
    candidates: int
    path: Path
    builds: int


@dataclass(frozen=True)
class ReplayReport:
    traces: list[Replayed]
    candidates: int
    """Distinct over all the traces, counted for each target."""
    removed: list[Path]
    """Traces of workloads or devices that the recipe no longer has."""
    compiled: int = 0
    """Candidates and builds that were compiled so that the workloads could go on."""
    notes: list[str] = field(default_factory=list)
    uncaptured: list[remarks.Uncaptured] = field(default_factory=list)
    discarded: list[str] = field(default_factory=list)
    """The files that the workloads changed in vain, since a dry run's writes are not kept."""
    builds: int = 0
    """The distinct builds that ship whole, such as nvcc's."""


def replay(
    recipe: ParsedRecipe,
    *,
    names: Sequence[str] = (),
    command: Sequence[str] = (),
    on_device: bool = False,
    writes: Sequence[str] = (),
    tolerate: Sequence[str] = (),
    progress: Progress = SILENT,
    fresh: set[str] | None = None,
) -> ReplayReport:
    """`fresh` gets the `code_key` of each candidate that had to be compiled."""
    chosen = workloads.select(recipe, names, command, "replay", writes, tolerate)
    if command and not names:
        chosen = [_named_apart(recipe, chosen[0])]
    project = Project.built(recipe)
    runs, traces = list[Run](), list[Trace]()
    entries: list[tuple[dict[str, Any], int]] = []
    for run in workloads.run_all(project, chosen, "replay", on_device, progress):
        runs.append(run)
        entries += run.entries
        for trace in _traces(project, run):
            trace.write(recipe.trace_folder / trace.file_name)
            traces.append(trace)
    compiled = {entry["key"] for entry in of_kind("compiled", entries)}
    if fresh is not None:
        fresh |= compiled
    notes, is_whole = [*remarks.notes(entries, recipe.folder)], not (names or command)
    notes += (note for p in project.providers for note in p.notes(entries, is_whole=is_whole))
    notes += workloads.of_idle_tolerance(runs)
    removed = list(_remove_leftovers(project)) if is_whole else []
    replayed = [_summary(trace, recipe.trace_folder / trace.file_name) for trace in traces]
    left = remarks.uncaptured(entries), remarks.discarded(entries, recipe.folder), _builds(traces)
    return ReplayReport(replayed, _candidates(traces), removed, len(compiled), notes, *left)


def _summary(trace: Trace, path: Path) -> Replayed:
    launches = sum(use.count for use in trace.uses)
    counts = _candidates([trace]), path, _builds([trace])
    return Replayed(trace.workload, trace.device.id, launches, *counts)


def _builds(traces: list[Trace]) -> int:
    captures = (trace.capture for trace in traces if trace.capture)
    return len({build.identity for each in captures for build in each.builds if build.files})


def leftover(project: Project, trace: Trace) -> str | None:
    """What a trace names that the recipe no longer has."""
    if trace.command is None and trace.workload not in project.recipe.workloads:
        return f"workload {trace.workload!r}"
    if not trace.on_device and trace.device not in (*project.devices, *project.recipe.devices):
        return f"device {trace.device.id!r}"
    return None


def _named_apart(recipe: ParsedRecipe, workload: Workload) -> Workload:
    """A command's name is a summary of it, and must not take the traces of another."""
    own = workload.run, _working_folder(recipe)
    apart = replace(workload, name=f"{workload.name}-{digest(own)[:8]}")
    commands = defaultdict(set)
    for path in recipe.trace_folder.glob(f"{glob.escape(workload.name)}*.json"):
        with suppress(RecordError):
            trace = Trace.read(path)
            commands[trace.workload].add((trace.command, trace.folder))
    taken = workload.name in recipe.workloads or commands[workload.name] - {own}
    return apart if taken or apart.name in commands else workload


def _working_folder(recipe: RecipeBase) -> str:
    return os.path.relpath(os.getcwd(), recipe.folder.resolve())


def _candidates(traces: list[Trace]) -> int:
    uses = (use for trace in traces for use in trace.uses)
    return len({(use.candidate, use.target, use.definitions) for use in uses})


def _traces(project: Project, run: Run) -> Iterator[Trace]:
    """One for each device that had a launch."""
    workload, device = run.workload, run.device
    for provider in project.providers:
        provider.review(workload.name, run.entries)
    if run.failure:
        raise run.failure
    uses = uses_by_device(run.entries)
    for item in of_kind("prebuilt", run.entries):
        uses.setdefault(Profile.from_json(item["device"]), ())
    for profile in sorted(uses, key=lambda profile: profile.id):
        trace = Trace(
            workload=workload.name,
            device=profile,
            uses=uses[profile],
            on_device=device is None,
            kernels={},
            readback="zeros" if workload.zeros and device else "error",
            command=workload.run if workload.from_command else None,
            definition=None if workload.from_command else workload.definition,
            folder=_working_folder(project.recipe) if workload.from_command else ".",
        )
        for provider in project.providers:
            trace = provider.annotate(trace, run.entries)
        yield trace


def _remove_leftovers(project: Project) -> Iterator[Path]:
    for path in sorted(project.recipe.trace_folder.glob("*.json")):
        try:
            trace = Trace.read(path)
        except RecordError:
            continue
        if leftover(project, trace):
            path.unlink()
            artifacts.remove_beside(path)
            yield path
