"""`replay`: runs workloads under the recorder, and writes a trace for each one and device."""

import glob
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kbundle.model.cards import card_of
from kbundle.model.devices import BUILT_IN, Profile, typical_device
from kbundle.model.encoding import digest
from kbundle.model.errors import RecordError
from kbundle.model.recipe import ParsedRecipe, RecipeBase, Workload
from kbundle.model.uncaptured import Uncaptured
from kbundle.model.warning import warning
from kbundle.pipeline import empty_runs, remarks, workloads
from kbundle.pipeline.command_flags import NO_FLAGS, CommandFlags, flags_of
from kbundle.pipeline.project import Project
from kbundle.pipeline.running import Run
from kbundle.providers.provider import Remaining
from kbundle.recording import artifacts
from kbundle.recording.journal import of_kind, uncaptured_in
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
    """The number of distinct candidates in all the traces, counted once for each target."""
    removed: list[Path]
    """Traces of workloads or devices that the recipe no longer has."""
    compiled: int = 0
    """Candidates and builds that were compiled so that the workloads could go on."""
    notes: list[str] = field(default_factory=list)
    uncaptured: list[Uncaptured] = field(default_factory=list)
    discarded: list[str] = field(default_factory=list)
    """The files whose changes were thrown away, as a dry run's writes are."""
    builds: int = 0
    """The number of distinct builds that ship whole, such as nvcc's."""
    remaining: list[Remaining] = field(default_factory=list)


def replay(
    recipe: ParsedRecipe,
    *,
    names: Sequence[str] = (),
    command: Sequence[str] = (),
    on_device: bool = False,
    writes: Sequence[str] = (),
    tolerate: Sequence[str] = (),
    flags: CommandFlags = NO_FLAGS,
    progress: Progress = SILENT,
    fresh: set[str] | None = None,
) -> ReplayReport:
    """Run the workloads and write their traces.

    The `code_key` of each candidate that had to be compiled is added to `fresh`.
    """
    chosen = workloads.select(recipe, names, command, "replay", writes, tolerate, flags)
    if command and not names:
        chosen = [_named_apart(recipe, chosen[0])]
    project = Project.built(recipe)
    runs, traces = list[Run](), list[Trace]()
    entries: list[tuple[dict[str, Any], int]] = []
    for run in workloads.run_all(project, chosen, "replay", on_device, progress):
        runs.append(run)
        entries += run.entries
        for provider in project.providers:
            provider.review(run.workload.name, run.entries)
        if run.failure and not run.launched_nothing:
            raise run.failure
        if not run.failure:
            traces += _write_traces(project, run)
    # Workloads that are not being replayed may launch something. `prune` sees to it that one does.
    is_part = not command and len(chosen) < len(recipe.workloads)
    empty = [run for run in runs if run.launched_nothing]
    for run in empty:
        if run.failure and not (is_part or empty_runs.has_working_peer(run, runs)):
            raise run.failure
    traces += (trace for run in empty for trace in _write_traces(project, run))
    compiled = {entry["key"] for entry in of_kind("compiled", entries)}
    if fresh is not None:
        fresh |= compiled
    notes, is_whole = [*remarks.notes(entries, recipe.folder)], not (names or command)
    notes += (note for p in project.providers for note in p.notes(entries, is_whole=is_whole))
    notes += workloads.unused_tolerate_warnings(runs)
    notes += map(empty_runs.warning_of, empty)
    notes += _borrowed_memory_warnings(project) if recipe.capture and not on_device else ()
    removed = list(_remove_leftovers(project)) if is_whole else []
    replayed = [_summary(trace, recipe.trace_folder / trace.file_name) for trace in traces]
    left = uncaptured_in(entries), remarks.discarded(entries, recipe.folder), _builds(traces)
    remaining = [item for provider in project.providers for item in provider.remaining(entries)]
    counts = _candidates(traces), removed, len(compiled)
    return ReplayReport(replayed, *counts, notes, *left, remaining)


def _borrowed_memory_warnings(project: Project) -> Iterator[str]:
    for device in project.devices:
        if not (device.memory_gib or device.id in BUILT_IN or device == typical_device(device.sm)):
            yield warning(
                "card-memory",
                f"The dry run gave {device.name} {card_of(device).memory_gib} GiB, the memory of "
                "another card. A program that sizes its batches by memory, as vLLM does, may "
                "launch other kernels on the real card. Give it `memory` in `devices`.",
            )


def _summary(trace: Trace, path: Path) -> Replayed:
    launches = sum(use.count for use in trace.uses)
    counts = _candidates([trace]), path, _builds([trace])
    return Replayed(trace.workload, trace.device.id, launches, *counts)


def _builds(traces: list[Trace]) -> int:
    captures = (trace.capture for trace in traces if trace.capture)
    return len({build.identity for each in captures for build in each.builds if build.files})


def leftover(project: Project, trace: Trace) -> str | None:
    """Name the trace's workload or device, if the recipe no longer has it."""
    if trace.command is None and trace.workload not in project.recipe.workloads:
        return f"workload {trace.workload!r}"
    if not trace.on_device and trace.device not in (*project.devices, *project.recipe.devices):
        return f"device {trace.device.id!r}"
    return None


def _named_apart(recipe: ParsedRecipe, workload: Workload) -> Workload:
    """Add a digest to a command's name if another command or workload has that name already."""
    own = workload.run, _working_folder(recipe), *flags_of(workload)
    apart = replace(workload, name=f"{workload.name}-{digest(own)[:8]}")
    commands = defaultdict(set)
    for path in recipe.trace_folder.glob(f"{glob.escape(workload.name)}*.json"):
        with suppress(RecordError):
            trace = Trace.read(path)
            commands[trace.workload].add((trace.command, trace.folder, *trace.flags))
    taken = workload.name in recipe.workloads or commands[workload.name] - {own}
    return apart if taken or apart.name in commands else workload


def _working_folder(recipe: RecipeBase) -> str:
    return os.path.relpath(os.getcwd(), recipe.folder.resolve())


def _candidates(traces: list[Trace]) -> int:
    uses = (use for trace in traces for use in trace.uses)
    return len({(use.candidate, use.target, use.definitions) for use in uses})


def _write_traces(project: Project, run: Run) -> list[Trace]:
    folder, traces = project.recipe.trace_folder, list(_traces(project, run))
    for trace in traces:
        trace.write(folder / trace.file_name)
        # Before its card was built in, the trace's file was named after the card's full name.
        if (former := f"{trace.workload}.{trace.device.long_id}.json") != trace.file_name:
            (folder / former).unlink(missing_ok=True)
            artifacts.remove_beside(folder / former)
    return traces


def _traces(project: Project, run: Run) -> Iterator[Trace]:
    """Yield a trace for each device that had a launch.

    A run that launched nothing gets empty traces, so that its earlier ones do not stand.
    """
    workload, device = run.workload, run.device
    uses = uses_by_device(run.entries)
    if run.launched_nothing:
        from kbundle.runtime.devices import driver

        uses = dict.fromkeys([device] if device else (gpu.profile for gpu in driver.gpus()), ())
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
            flags=flags_of(workload) if workload.from_command else (),
            memory_gib=device.memory_gib if device else None,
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
