"""`replay`: runs workloads under the recorder, and writes a trace for each one and device."""

import glob
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kbundle.model.definitions import Definitions
from kbundle.model.devices import Profile
from kbundle.model.encoding import digest
from kbundle.model.errors import RecordError, UsageError
from kbundle.model.recipe import ParsedRecipe, RecipeBase, Workload
from kbundle.pipeline import remarks, workloads
from kbundle.pipeline.project import Project
from kbundle.recording.journal import Entries, of_kind
from kbundle.recording.traces import Trace
from kbundle.recording.uses import Use, merged
from kbundle.system.frames import shorten
from kbundle.system.progress import Progress


@dataclass(frozen=True)
class Replayed:
    workload: str
    device: str
    launches: int
    candidates: int
    path: Path


@dataclass(frozen=True)
class ReplayReport:
    traces: list[Replayed]
    candidates: int
    """Distinct over all the traces, counted for each target."""
    removed: list[Path]
    """Traces of workloads or devices that the recipe no longer has."""
    compiled: int = 0
    """Candidates that were compiled so that the workloads could go on."""
    notes: list[str] = field(default_factory=list)


def replay(
    recipe: ParsedRecipe,
    *,
    names: Sequence[str] = (),
    command: Sequence[str] = (),
    on_device: bool = False,
    progress: Progress | None = None,
    fresh: set[str] | None = None,
) -> ReplayReport:
    """`fresh` gets the `code_key` of each candidate that had to be compiled."""
    progress = progress or Progress()
    if not (chosen := workloads.select(recipe, names, command)):
        raise UsageError(
            f"{recipe.path} has no workloads. Add a [workloads.NAME] table, "
            "or give a command: kbundle replay -- python program.py"
        )
    if command and not names:
        chosen = [_named_apart(recipe, chosen[0])]
    project = Project.built(recipe)
    devices = workloads.devices_for(project, on_device)
    progress.begin("Replaying", len(chosen) * len(devices))
    traces, entries = list[Trace](), list[tuple[dict[str, Any], int]]()
    for workload in chosen:
        made: list[Trace] = []
        for device in devices:
            progress.status(workload.name + (f" on {device.id}" if device else ""))
            run = workloads.run(project, workload, "replay", device, progress)
            made += _traces(project, workload, device, run)
            entries += [*run.entries, *run.remarks]
            progress.advance()
        for trace in made:
            trace.write(recipe.trace_folder / trace.file_name)
        traces += made
    compiled = {entry["key"] for entry in of_kind("compiled", entries)}
    if fresh is not None:
        fresh |= compiled
    notes, is_whole = [*remarks.notes(entries, recipe.folder)], not (names or command)
    notes += (note for p in project.providers if is_whole for note in p.unmatched(entries))
    return ReplayReport(
        traces=[
            Replayed(
                workload=trace.workload,
                device=trace.device.id,
                launches=sum(use.count for use in trace.uses),
                candidates=_candidates([trace]),
                path=recipe.trace_folder / trace.file_name,
            )
            for trace in traces
        ],
        candidates=_candidates(traces),
        removed=list(_remove_leftovers(project)) if is_whole else [],
        compiled=len(compiled),
        notes=notes,
    )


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
    return len({(use.candidate, use.target) for trace in traces for use in trace.uses})


def _traces(
    project: Project, workload: Workload, device: Profile | None, run: workloads.Run
) -> Iterator[Trace]:
    """One for each device that had a launch."""
    for provider in project.providers:
        provider.review(workload.name, run.entries)
    uses = _uses(run.entries, project.recipe.folder)
    if run.failure or not uses:
        raise run.failure or workloads.nothing_launched(project, workload, device)
    for profile in sorted(uses, key=lambda profile: profile.id):
        trace = Trace(
            workload=workload.name,
            device=profile,
            uses=merged(uses[profile]),
            on_device=device is None,
            zeros=workload.zeros and device is not None,
            command=workload.run if workload.from_command else None,
            definition=None if workload.from_command else workload.definition,
            folder=_working_folder(project.recipe) if workload.from_command else ".",
        )
        for provider in project.providers:
            trace = provider.annotate(trace, run.entries)
        yield trace


def _uses(entries: Entries, folder: Path) -> dict[Profile, list[Use]]:
    definitions, uses = {}, defaultdict(list)
    for entry in of_kind("definitions", entries):
        found = Definitions.from_json(entry["definitions"])
        places = {
            name: (shorten(file, folder), line) for name, (file, line) in found.places.items()
        }
        definitions[found.digest] = replace(found, places=places)
    for entry, count in entries:
        if entry["kind"] == "use":
            device = Profile.from_json(entry["device"])
            uses[device].append(
                replace(Use.from_json(entry["use"], definitions, device.sm), count=count)
            )
    return uses


def _remove_leftovers(project: Project) -> Iterator[Path]:
    for path in sorted(project.recipe.trace_folder.glob("*.json")):
        try:
            trace = Trace.read(path)
        except RecordError:
            continue
        if leftover(project, trace):
            path.unlink()
            yield path
