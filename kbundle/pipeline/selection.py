"""Gathers the traces and miss logs that `prune` goes by, and sees that none is lacking."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from kbundle.model.devices import Profile
from kbundle.model.encoding import reading_record
from kbundle.model.errors import RecordError, StaleError, listing
from kbundle.model.requests import is_miss_log, parse_miss_log
from kbundle.pipeline.project import Project
from kbundle.pipeline.replay import leftover
from kbundle.providers.provider import Selection
from kbundle.recording import artifacts
from kbundle.recording.traces import Trace
from kbundle.system.files import read_text


def select(project: Project, extra: Sequence[Path], *, skip_unservable: bool) -> Selection:
    given = {path.resolve(): path for item in extra for path in _files(item)}
    # Each trace names the file of artifacts that is its own.
    given = {real: path for real, path in given.items() if path.suffix != artifacts.SUFFIX}
    selection, folder = Selection(brought={*given.values()}), project.recipe.trace_folder
    selection.skips_unservable = skip_unservable
    for path in sorted(folder.glob("*.json")):
        if path.resolve() in given:
            continue
        if gone := leftover(project, trace := Trace.read(path)):
            cause = f"{path} is for {gone}, which the recipe no longer has."
            raise StaleError(cause, "Run `kbundle replay`.")
        _add_trace(project, selection, trace, path)
    for path in given.values():
        # Read once, since it may be a pipe.
        with reading_record(path, "trace or miss log", "Name a file that kbundle wrote."):
            text = read_text(path, errors="replace")
        if is_miss_log(text):
            _add_requests(project, selection, text, path)
        else:
            _add_trace(project, selection, Trace.read(path, text), path)
    for name in project.recipe.workloads:
        for device in project.devices:
            if not any(_stands_for(trace, name, device) for trace in selection.traces.values()):
                raise StaleError(
                    f"{folder} has no trace of workload {name} on {device.id}.",
                    f"Run `kbundle replay --workload {shlex.quote(name)}`.",
                )
    return selection


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(file for file in path.rglob("[!.]*") if file.is_file())


def _add_trace(project: Project, selection: Selection, trace: Trace, path: Path) -> None:
    if workload := project.recipe.workloads.get(trace.workload):
        if trace.command:
            command = shlex.join(trace.command)
            selection.notes.add(f"Workload {workload.name} was traced as `{command}` instead.")
        elif trace.definition != workload.definition:
            raise trace.stale(path, f"was made before workloads.{workload.name} changed")
    selection.traces[path] = trace


def _stands_for(trace: Trace, workload: str, device: Profile) -> bool:
    """A trace from real hardware also counts for other devices of its capability."""
    same = trace.device.sm == device.sm if trace.on_device else trace.device == device
    return trace.workload == workload and same


def _add_requests(project: Project, selection: Selection, text: str, path: Path) -> None:
    lines = list(parse_miss_log(text, path, selection.line))
    own = [(place, request) for place, bundle, request in lines if bundle == project.recipe.name]
    others = listing(sorted({bundle for _, bundle, _ in lines} - {project.recipe.name}))
    if others and not own:
        raise RecordError(
            f"{path} logs only the misses of {others}, and this recipe is {project.recipe.name}.",
            'Leave it out, or correct its "bundle" fields after a rename.',
        )
    skipped = f", and skipped {len(lines) - len(own)} made of {others}" if others else ""
    selection.notes.add(f"Read {len(own)} request{'s' * (len(own) != 1)} from {path}{skipped}.")
    for place, request in own:
        with selection.line():
            project.owner(request.jit).admit(place, request)
            selection.requests.append((place, request))
