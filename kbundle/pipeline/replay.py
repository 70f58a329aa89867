"""`replay`: runs workloads under the recorder, and writes a trace for each one and device."""

import glob
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from kbundle.model.catalog import Exemptions
from kbundle.model.devices import Profile
from kbundle.model.encoding import digest
from kbundle.model.errors import RecordError, UsageError
from kbundle.model.recipe import ParsedRecipe, RecipeBase, Workload
from kbundle.pipeline import workloads
from kbundle.pipeline.captured.tracing import require_all_captured, traces_of
from kbundle.pipeline.project import Project
from kbundle.pipeline.remarks import Remarks
from kbundle.recording.traces import Launched, Trace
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
    """Captured candidates that were compiled so that the workloads could go on."""
    notes: list[str] = field(default_factory=list)


@dataclass
class _Tally:
    compiled: set[str] = field(default_factory=set)
    remarks: Remarks = field(default_factory=Remarks)
    skipped: set[str] = field(default_factory=set)

    def notes(self, skip: Sequence[str]) -> Iterator[str]:
        for pattern in skip:
            if not any(fnmatchcase(kernel, pattern) for kernel in self.skipped):
                yield f"`skip` has {pattern!r}, which no kernel matches. Names start with a module."


def replay(
    recipe: ParsedRecipe,
    *,
    names: Sequence[str] = (),
    command: Sequence[str] = (),
    on_device: bool = False,
    progress: Progress | None = None,
) -> ReplayReport:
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
    traces, tally = [], _Tally()
    for workload in chosen:
        made = [trace for d in devices for trace in _record(project, workload, d, tally, progress)]
        for trace in made:
            trace.write(recipe.trace_folder / trace.file_name)
        traces += made
    return ReplayReport(
        traces=[
            Replayed(
                workload=trace.workload,
                device=trace.device.id,
                launches=trace.count,
                candidates=len(trace.candidates()),
                path=recipe.trace_folder / trace.file_name,
            )
            for trace in traces
        ],
        candidates=len({item for trace in traces for item in trace.candidates()}),
        removed=[] if names or command else list(_remove_leftovers(project)),
        compiled=len(tally.compiled),
        notes=[
            *tally.remarks.notes(recipe.folder),
            *tally.notes(recipe.capture.skip if recipe.capture and not (names or command) else ()),
        ],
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


def _record(
    project: Project,
    workload: Workload,
    device: Profile | None,
    tally: _Tally,
    progress: Progress,
) -> list[Trace]:
    progress.status(workload.name + (f" on {device.id}" if device else ""))
    run = workloads.run(project, workload, "replay", device, progress)
    require_all_captured(project, workload.name, run.entries)
    if run.failure:
        raise run.failure
    tally.remarks.update(run.remarks)
    counts: defaultdict[Profile, Counter[Launched]] = defaultdict(Counter)
    exemptions: defaultdict[Profile, defaultdict[str, Exemptions]] = defaultdict(
        lambda: defaultdict(Exemptions)
    )
    for entry, count in run.entries:
        if entry["kind"] == "launch":
            counts[Profile.from_json(entry["device"])][Launched.from_json(entry["launch"])] += count
        elif entry["kind"] == "compiled":
            tally.compiled.add(entry["key"])
        elif entry["kind"] == "skipped":
            tally.skipped.add(entry["kernel"])
        elif entry["kind"] == "exempt":
            profile = Profile.from_json(entry["device"])
            exemptions[profile][entry["kernel"]] |= Exemptions.from_json(entry["exemptions"])
    captured = traces_of(project, run.entries, counts) if project.recipe.capture else {}
    if not (counts or captured):
        raise workloads.nothing_launched(project.recipe, workload, device)
    progress.advance()

    def trace(profile: Profile) -> Trace:
        names = {item.candidate.kernel for item in counts[profile]} | exemptions[profile].keys()
        kernels = {
            name: project.dispatch_digest(name, profile, exemptions[profile][name])
            for name in names & project.families.keys()
        }
        return Trace(
            workload=workload.name,
            device=profile,
            launches=tuple(replace(item, count=n) for item, n in counts[profile].items()),
            kernels=kernels,
            on_device=device is None,
            zeros=workload.zeros and device is not None,
            command=workload.run if workload.from_command else None,
            definition=None if workload.from_command else workload.definition,
            captured=captured.get(profile),
            folder=_working_folder(project.recipe) if workload.from_command else ".",
        )

    return [
        trace(profile) for profile in sorted({*counts, *captured}, key=lambda profile: profile.id)
    ]


def _remove_leftovers(project: Project) -> Iterator[Path]:
    for path in sorted(project.recipe.trace_folder.glob("*.json")):
        try:
            trace = Trace.read(path)
        except RecordError:
            continue
        if leftover(project, trace):
            path.unlink()
            yield path
