"""Turns what a captured workload journalled into its trace, and tells when a trace is stale."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kbundle.model.captured import Decision
from kbundle.model.devices import Profile
from kbundle.model.encoding import compact, digest
from kbundle.model.errors import WorkloadError
from kbundle.model.kernel_source import KernelSource
from kbundle.pipeline.project import Project
from kbundle.recording.captured import CapturedLaunch, CapturedTrace

Entries = Iterable[tuple[Mapping[str, Any], int]]


def traces_of(
    project: Project, entries: Entries, devices: Iterable[Profile]
) -> dict[Profile, CapturedTrace]:
    """One for each device that had a captured launch, and for each of `devices`."""
    sources: dict[str, KernelSource] = {}
    counts: dict[Profile, Counter[CapturedLaunch]] = {device: Counter() for device in devices}
    decisions: dict[Profile, dict[bytes, Decision]] = {}
    for entry, count in entries:
        if entry["kind"] == "source":
            source = _relative(KernelSource.from_json(entry["source"]), project.recipe.folder)
            sources[source.digest] = source
        elif entry["kind"] == "captured":
            launches = counts.setdefault(Profile.from_json(entry["device"]), Counter())
            launches[CapturedLaunch.from_json(entry["launch"])] += count
        elif entry["kind"] == "decision":
            decision = Decision.from_json(entry["decision"])
            decisions.setdefault(decision.device, {})[compact(entry["decision"])] = decision
    traces = {}
    for device, launches in counts.items():
        used = {item.source: sources[item.source] for item in launches}
        paths = sorted({path for source in used.values() for path, _ in source.places.values()})
        traces[device] = CapturedTrace(
            settings=settings_digest(project, device),
            launches=_merged(launches),
            decisions=list(decisions.get(device, {}).values()),
            sources=used,
            files={p: found for p in paths if (found := _sha256(project.recipe.folder / p))},
        )
    return traces


def require_all_captured(project: Project, workload: str, entries: Entries) -> None:
    folder = project.recipe.folder
    lines = {
        f"  {shorten(e['file'], folder)}:{e['line']}: {e['kernel']}: {e['cause']}"
        for e, _ in entries
        if e["kind"] == "uncaptured"
    }
    if lines:
        raise WorkloadError(
            "\n".join(
                [
                    f"Workload {workload} has kernels that cannot be captured:",
                    *sorted(lines),
                    "Change them, or leave them to Triton by listing their names in `skip`.",
                ]
            )
        )


def settings_digest(project: Project, device: Profile) -> str:
    """Of what decides which candidates a workload asks for on `device`."""
    settings = project.recipe.capture
    assert settings is not None
    winners = [w for w in project.tuning.captured_winners if w.device.sm == device.sm]
    choices = [[vars(winner.key), winner.device.name, winner.config] for winner in winners]
    return digest([sorted(settings.skip), settings.untuned, sorted(choices, key=compact)])


def edited_files(trace: CapturedTrace, folder: Path) -> set[str]:
    """A file that this machine lacks is not known to have changed."""
    return {
        path for path, then in trace.files.items() if _sha256(folder / path) not in (None, then)
    }


def shorten(file: str, folder: Path) -> str:
    """From the recipe's folder, for a file inside it."""
    path, root = Path(file).resolve(), folder.resolve()
    return os.path.relpath(path, root) if path.is_relative_to(root) else file


def _merged(launches: Counter[CapturedLaunch]) -> list[CapturedLaunch]:
    """A config that was launched as well as raced is listed once."""
    launched = [replace(item, count=n) for item, n in launches.items() if not item.raced]
    return launched + [i for i in launches if i.raced and replace(i, raced=False) not in launches]


def _relative(source: KernelSource, folder: Path) -> KernelSource:
    places = {name: (shorten(file, folder), line) for name, (file, line) in source.places.items()}
    return replace(source, places=places)


def _sha256(path: Path) -> str | None:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return None
