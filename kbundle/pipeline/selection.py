"""Gathers the traces and miss logs that `prune` reads, and checks that none is missing or stale."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from kbundle.model.devices import Profile
from kbundle.model.encoding import reading_record
from kbundle.model.errors import RecordError, StaleError, listing
from kbundle.model.requests import Request, is_miss_log, parse_miss_log
from kbundle.model.warning import warning
from kbundle.pipeline import miss_logs
from kbundle.pipeline.project import Project
from kbundle.pipeline.replay import leftover
from kbundle.providers.provider import Selection
from kbundle.recording import artifacts
from kbundle.recording.traces import Trace
from kbundle.system.files import read_text

_MOST_CAUSES = 3


@dataclass
class RecipeSelection(Selection):
    """A selection that skips the stale lines of the miss logs that the recipe lists.

    Those logs are read by every later `ship`, so a line that an edit has outdated must not fail it.
    """

    stale_lines: dict[Path, list[str]] = field(default_factory=dict)
    """For each listed log, why each of its skipped lines cannot be served."""
    listed_requests: list[Request] = field(default_factory=list)
    """This recipe's requests in the listed logs, including those that are skipped."""

    @contextmanager
    def line(self) -> Iterator[None]:
        with super().line():
            try:
                yield
            except RecordError as error:
                # The cause starts with the line's place.
                logs = (log for log in self.stale_lines if error.cause.startswith(f"{log}:"))
                if (log := next(logs, None)) is None:
                    raise
                self.stale_lines[log].append(error.cause)

    def stale_line_warnings(self) -> Iterator[str]:
        """Call this after the providers have pruned, since they find most of the stale lines."""
        for log, causes in self.stale_lines.items():
            if causes := list(dict.fromkeys(causes)):
                shown = [cause.partition("\n")[0] for cause in causes[:_MOST_CAUSES]]
                shown += [f"and {len(causes) - len(shown)} more"] * (len(causes) > len(shown))
                yield warning(
                    "stale-miss",
                    f"Skipped {len(causes)} line{'s' * (len(causes) != 1)} of {log}:\n"
                    + "".join(f"  {text}\n" for text in shown)
                    + "If production still makes such a call, it will miss. Extend the recipe to "
                    "serve it, or else remove the line.",
                )


def select(project: Project, extra: Sequence[Path], *, skip_unservable: bool) -> RecipeSelection:
    logs = miss_logs.read_listed(project.recipe)
    if logs.errors:
        raise logs.errors[0]
    listed = {path.resolve() for path in logs.texts}
    files = (path for item in extra for path in miss_logs.files_under(item))
    given = {real: path for path in files if (real := path.resolve()) not in listed}
    # Each trace names the file of artifacts that is its own.
    given = {real: path for real, path in given.items() if path.suffix != artifacts.SUFFIX}
    selection, folder = RecipeSelection(external={*given.values()}), project.recipe.trace_folder
    selection.skips_unservable = skip_unservable
    for path in sorted(folder.glob("*.json")):
        if path.resolve() in given:
            continue
        if gone := leftover(project, trace := Trace.read(path)):
            cause = f"{path} is for {gone}, which the recipe no longer has."
            raise StaleError(cause, "Run `kbundle replay`.")
        if _has_other_memory(project, trace):
            raise trace.stale(path, f"was made before the `memory` of {trace.device.id} changed")
        _add_trace(project, selection, trace, path)
    for path in given.values():
        # Read once, since it may be a pipe.
        with reading_record(path, "trace or miss log", "Name a file that kbundle wrote."):
            text = read_text(path, errors="replace")
        if is_miss_log(text):
            _add_requests(project, selection, text, path)
        else:
            _add_trace(project, selection, Trace.read(path, text), path)
    _add_listed_logs(project, selection, logs)
    _require_traces(project, selection)
    return selection


def _require_traces(project: Project, selection: Selection) -> None:
    """Each workload needs a trace for each device, and at least one must have launched there."""
    folder, traces = project.recipe.trace_folder, selection.traces.values()
    for name in project.recipe.workloads:
        for device in project.devices:
            if not any(_stands_for(trace, name, device) for trace in traces):
                raise StaleError(
                    f"{folder} has no trace of workload {name} on {device.id}.",
                    f"Run `kbundle replay --workload {shlex.quote(name)}`.",
                )
    for device in project.devices:
        own = [trace for trace in traces if _stands_for(trace, trace.workload, device)]
        if own and all(trace.is_empty for trace in own):
            raise StaleError(
                f"Every workload launched nothing on {device.id}.",
                "Make one of them launch a kernel, then run `kbundle replay`.",
            )


def _has_other_memory(project: Project, trace: Trace) -> bool:
    today = (device.memory_gib for device in project.devices if device == trace.device)
    return not trace.on_device and any(memory != trace.memory_gib for memory in today)


def _add_trace(project: Project, selection: Selection, trace: Trace, path: Path) -> None:
    if workload := project.recipe.workloads.get(trace.workload):
        if trace.command:
            command = shlex.join(trace.command)
            text = f"Workload {workload.name} was traced as `{command}` instead."
            selection.notes.add(warning("workload-replaced", text))
        elif trace.definition != workload.definition:
            raise trace.stale(path, f"was made before workloads.{workload.name} changed")
    selection.traces[path] = trace


def _stands_for(trace: Trace, workload: str, device: Profile) -> bool:
    """Whether the trace covers a workload on a device. A real GPU covers its whole capability."""
    same = trace.device.sm == device.sm if trace.on_device else trace.device == device
    return trace.workload == workload and same


def _add_listed_logs(
    project: Project, selection: RecipeSelection, logs: miss_logs.ListedLogs
) -> None:
    selection.notes.update(logs.warnings)
    selection.stale_lines = {path: [] for path in logs.texts}
    for path, text in logs.texts.items():
        try:
            selection.listed_requests += _add_requests(project, selection, text, path)
        except _ForeignLogError as error:
            selection.notes.add(warning("foreign-miss-log", str(error)))


class _ForeignLogError(RecordError):
    """A miss log has only the requests that were made of other bundles."""


def _add_requests(project: Project, selection: Selection, text: str, path: Path) -> list[Request]:
    """Add a miss log's usable requests, and return all that were made of this recipe's bundle."""
    lines = list(parse_miss_log(text, path, selection.line))
    own = [(place, request) for place, bundle, request in lines if bundle == project.recipe.name]
    others = listing(sorted({bundle for _, bundle, _ in lines} - {project.recipe.name}))
    if others and not own:
        raise _ForeignLogError(
            f"{path} logs only the misses of {others}, and this recipe is {project.recipe.name}.",
            'Leave it out, or correct its "bundle" fields after a rename.',
        )
    skipped = f", and skipped {len(lines) - len(own)} made of {others}" if others else ""
    selection.notes.add(f"Read {len(own)} request{'s' * (len(own) != 1)} from {path}{skipped}.")
    for place, request in own:
        with selection.line():
            project.owner(request.jit).admit(place, request)
            selection.requests.append((place, request))
    return [request for _, request in own]
