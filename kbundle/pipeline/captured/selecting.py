"""Decides which traces speak for today's captured kernels, and which are too old to use."""

import shlex
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from kbundle.model.errors import RecordError, StaleError, listing
from kbundle.pipeline.captured.demand import Demand
from kbundle.pipeline.captured.tracing import edited_files, settings_digest
from kbundle.pipeline.project import Project
from kbundle.recording.traces import Trace


def demand_of(
    project: Project, traces: Mapping[Path, Trace], brought: Collection[Path] = ()
) -> Demand:
    """A trace from before an edit still counts, if another shows the kernel as it is now.

    Of a trace that was `brought` from elsewhere, it cannot be told whether it is that old.
    """
    assert project.recipe.capture is not None
    demand, folder = Demand(project.recipe.capture), project.recipe.folder
    captured = [(path, trace, trace.captured) for path, trace in traces.items() if trace.captured]
    edits = {path: edited_files(part, folder) for path, _, part in captured}
    demand.know((part, edits[path]) for path, _, part in captured if path not in brought)
    demand.know((part, edits[path]) for path, _, part in captured if path in brought)
    for path, trace, part in captured:
        if part.settings != settings_digest(project, trace.device):
            raise stale_trace(
                path, trace, "was made under another [capture] table or other winners"
            )
        for item in part.launches:
            if not demand.knows(item.specialization.kernel):
                files = listing(sorted(edits[path]), most=3)
                raise stale_trace(path, trace, f"was made before {files} changed")
        demand.add_trace(part, trace.device, f"{trace.workload} on {trace.device.id}")
    return demand


def demand_so_far(project: Project) -> Demand:
    """From those of the recipe's traces that are usable, for a build that comes before a replay."""
    usable = {}
    for path in sorted(project.recipe.trace_folder.glob("*.json")):
        with suppress(RecordError, StaleError):
            demand_of(project, {path: (trace := Trace.read(path))})
            usable[path] = trace
    return demand_of(project, usable)


def stale_trace(path: Path, trace: Trace, cause: str) -> StaleError:
    words = ["kbundle", "replay", "--workload", trace.workload]
    if trace.on_device:
        words.insert(2, "--on-device")
    if trace.command:
        words += ["--", *trace.command]
    return StaleError(f"{path} {cause}. Run `{shlex.join(words)}`.")
