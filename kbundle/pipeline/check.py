"""`check`: the coverage gate. It needs only the recipe's workloads and the shipped bundle."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kbundle.bundle.reader import Bundle
from kbundle.model.errors import StaleError, UsageError
from kbundle.model.recipe import ParsedRecipe
from kbundle.pipeline import workloads
from kbundle.pipeline.gates import size_verdict
from kbundle.pipeline.project import Project
from kbundle.system.frames import shorten
from kbundle.system.progress import Progress


@dataclass(frozen=True, order=True)
class Finding:
    file: str
    line: int
    kernel: str
    workload: str
    device: str
    message: str
    cause: str
    """The message, less its fix."""


@dataclass(frozen=True)
class CheckReport:
    bundle: Path
    runs: int
    launches: int
    misses: list[Finding]
    changed: list[Finding]
    """Calls that the bundle serves, but not with the candidate that the recipe would choose."""
    error: str | None = None
    approximate: list[Finding] = field(default_factory=list)
    """Calls that get code which assumes less than it could."""
    notes: list[str] = field(default_factory=list)


def check(
    recipe: ParsedRecipe,
    *,
    names: Sequence[str] = (),
    command: Sequence[str] = (),
    on_device: bool = False,
    fresh: bool = False,
    progress: Progress | None = None,
) -> CheckReport:
    progress = progress or Progress()
    if not (chosen := workloads.select(recipe, names, command)):
        raise UsageError(
            f"{recipe.path} has no workloads to check against. Add a [workloads.NAME] table, "
            "or give a command: kbundle check -- python program.py"
        )
    if not recipe.output.exists():
        raise StaleError(f"{recipe.output} does not exist.", "Run `kbundle ship` first.")
    (bundle := Bundle(recipe.output)).verify()
    project = Project.built(recipe, bundle)
    devices = workloads.devices_for(project, on_device)
    progress.begin("Checking", len(chosen) * len(devices))
    findings: dict[str, set[Finding]] = {"miss": set(), "changed": set(), "approximate": set()}
    launches, problems, pins = 0, [], set[tuple[str, str]]()
    for workload in chosen:
        for device in devices:
            progress.status(workload.name + (f" on {device.id}" if device else ""))
            run = workloads.run(project, workload, "check", device, progress)
            for entry, count in run.entries:
                if entry["kind"] == "use":
                    launches += count
                    continue
                place = shorten(entry["file"], recipe.folder), entry["line"]
                if entry["kind"] == "pin":
                    pins.add(("{}:{}".format(*place), entry["sha256"]))
                    continue
                about = (
                    entry["kernel"],
                    workload.name,
                    entry["device"],
                    entry["message"],
                    entry["cause"],
                )
                findings[entry["kind"]].add(Finding(*place, *about))
            if run.failure or all(entry["kind"] == "pin" for entry, _ in run.entries):
                problems.append(
                    str(run.failure or workloads.nothing_launched(project, workload, device))
                )
            progress.advance()
    misses, changed = sorted(findings["miss"]), sorted(findings["changed"])
    if misses or changed:
        problems.append(
            f"{recipe.output.name} does not cover its workloads (misses: {len(misses)}, changed "
            f"choices: {len(changed)}). Run `kbundle ship`."
        )
    problems += (text for provider in project.providers for text in provider.shortcomings(bundle))
    problems += filter(None, [size_verdict(recipe, bundle, None)])
    doubts = [text for p in project.providers for text in p.doubts(bundle, insist=fresh)]
    doubts += _wrong_pins(recipe.output, pins)
    problems += doubts if fresh else []
    runs = len(chosen) * len(devices)
    return CheckReport(
        recipe.output,
        runs,
        launches,
        misses,
        changed,
        "\n".join(problems) or None,
        sorted(findings["approximate"]),
        [] if fresh else doubts,
    )


def _wrong_pins(bundle: Path, pins: set[tuple[str, str]]) -> Iterator[str]:
    actual = hashlib.sha256(bundle.read_bytes()).hexdigest() if pins else ""
    for place, pinned in sorted(pins):
        if pinned.lower() != actual:
            yield f"{place} pins another bundle than {bundle.name}, and will fail. Pin {actual}."
