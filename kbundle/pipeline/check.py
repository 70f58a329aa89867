"""`check`: the coverage gate. It needs only the recipe's workloads and the shipped bundle."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kbundle.model.catalog import candidate_key
from kbundle.model.devices import Profile
from kbundle.model.errors import StaleError, UsageError, listing
from kbundle.model.recipe import ParsedRecipe
from kbundle.pipeline import workloads
from kbundle.pipeline.captured.tracing import shorten
from kbundle.pipeline.freshness import change_since, why_unknown
from kbundle.pipeline.gates import size_verdict
from kbundle.pipeline.project import Project
from kbundle.system.progress import Progress


@dataclass(frozen=True, order=True)
class Finding:
    file: str
    line: int
    kernel: str
    workload: str
    device: str
    message: str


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
    project = Project.shipped(recipe)
    project.bundle.verify()
    shipped = project.bundle.captured.settings
    if recipe.capture and not (shipped and shipped == recipe.capture):
        raise StaleError(
            f"{recipe.output} was made under another [capture] table. Run `kbundle ship`."
        )
    devices = workloads.devices_for(project, on_device)
    progress.begin("Checking", len(chosen) * len(devices))
    findings: dict[str, set[Finding]] = {"miss": set(), "changed": set(), "approximate": set()}
    launches, problems, pins = 0, [], set[tuple[str, str]]()
    for workload in chosen:
        for device in devices:
            progress.status(workload.name + (f" on {device.id}" if device else ""))
            run = workloads.run(project, workload, "check", device, progress)
            for entry, count in run.entries:
                if entry["kind"] == "launch":
                    launches += count
                    continue
                if entry["kind"] == "pin":
                    place = f"{shorten(entry['file'], recipe.folder)}:{entry['line']}"
                    pins.add((place, entry["sha256"]))
                    continue
                about = shorten(entry["file"], recipe.folder), entry["line"], entry["kernel"]
                where = workload.name, Profile.from_json(entry["device"]).id
                findings[entry["kind"]].add(Finding(*about, *where, entry["message"]))
            if run.failure or all(entry["kind"] == "pin" for entry, _ in run.entries):
                problems.append(
                    str(run.failure or workloads.nothing_launched(recipe, workload, device))
                )
            progress.advance()
    misses, changed = sorted(findings["miss"]), sorted(findings["changed"])
    if misses or changed:
        problems.append(
            f"{recipe.output.name} does not cover its workloads (misses: {len(misses)}, changed "
            f"choices: {len(changed)}). Run `kbundle ship`."
        )
    problems += filter(None, [_keep_verdict(project), size_verdict(recipe, project.bundle, None)])
    doubts = [*_staleness(project, recipe, insist=fresh), *_wrong_pins(recipe.output, pins)]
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


def _staleness(project: Project, parsed: ParsedRecipe, *, insist: bool) -> Iterator[str]:
    """A gate that has only the bundle and the workloads is no cause for a note."""
    origin, name = project.bundle.origin, parsed.output.name
    new_tables = parsed.source_dependent.keys() - origin.source_info.keys()
    if cause := why_unknown(project.recipe, origin.inputs):
        if insist:
            yield (
                f"--fresh cannot tell whether {name} is out of date: {cause}. "
                "Run this beside the sources, on a bundle from today's `kbundle ship`."
            )
        if "paths" not in origin.inputs:
            return
    inputs = {**origin.inputs, "paths": {}} if cause else origin.inputs
    if change := change_since(project.recipe, inputs, new_tables):
        yield f"{name} is out of date: {change}. Run `kbundle ship`."


def _wrong_pins(bundle: Path, pins: set[tuple[str, str]]) -> Iterator[str]:
    actual = hashlib.sha256(bundle.read_bytes()).hexdigest() if pins else ""
    for place, pinned in sorted(pins):
        if pinned.lower() != actual:
            yield f"{place} pins another bundle than {bundle.name}, and will fail. Pin {actual}."


def _keep_verdict(project: Project) -> str | None:
    lacking = {}
    for name, spec in project.recipe.kernels.items():
        shipped = project.bundle.family(name) if spec.keep else None
        present = {
            candidate_key(v.candidate, v.target) for v in project.bundle.variants(name) if shipped
        }
        for target, ordinal, _ in spec.kept():
            key = candidate_key(candidate := spec.rules.candidate(ordinal), target)
            if key not in present and not (
                shipped and key in shipped.exemptions.unusable_candidates
            ):
                lacking[key] = f"{candidate} for {target}"
    if not lacking:
        return None
    names = listing(lacking.values(), most=4)
    return f"{project.recipe.output.name} lacks what `keep` asks for: {names}. Run `kbundle ship`."
