"""Works out what to ship: the union of the traces, the miss logs and the `keep` rules."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kbundle.model.candidates import Bucket
from kbundle.model.catalog import Exemptions, candidate_key
from kbundle.model.devices import Profile
from kbundle.model.encoding import reading_record
from kbundle.model.errors import ArgumentError, KernelMissingError, RecordError, StaleError, listing
from kbundle.model.requests import CapturedRequest, is_miss_log, parse_miss_log
from kbundle.model.targets import Target
from kbundle.pipeline.captured.demand import Demand
from kbundle.pipeline.captured.selecting import demand_of, stale_trace
from kbundle.pipeline.project import Project
from kbundle.pipeline.replay import leftover
from kbundle.recording.preferred import passed_over
from kbundle.recording.traces import Trace
from kbundle.runtime.dispatch.choice import choose
from kbundle.runtime.dispatch.preferences import Preferences
from kbundle.system.files import read_text


@dataclass(frozen=True)
class Use:
    """A bucket that was asked for on a device."""

    kernel: str
    device: Profile
    target: Target
    combination: int
    bucket: Bucket
    specialized: bool


@dataclass
class Selection:
    kept: defaultdict[tuple[str, Target, int], set[str]] = field(
        default_factory=lambda: defaultdict(set)
    )
    """Why each kernel, target and ordinal is shipped."""
    uses: set[Use] = field(default_factory=set)
    exemptions: defaultdict[str, Exemptions] = field(
        default_factory=lambda: defaultdict(Exemptions)
    )
    traces: dict[Path, Trace] = field(default_factory=dict)
    requests: list[CapturedRequest] = field(default_factory=list)
    """The miss logs' lines for captured kernels."""
    captured: Demand | None = None
    notes: set[str] = field(default_factory=set)


def select(project: Project, extra: Sequence[Path]) -> Selection:
    selection = Selection()
    given = {path.resolve(): path for item in extra for path in _files(item)}
    for path in sorted(project.recipe.trace_folder.glob("*.json")):
        if path.resolve() in given:
            continue
        if gone := leftover(project, trace := Trace.read(path)):
            raise StaleError(
                f"{path} is for {gone}, which the recipe no longer has. Run `kbundle replay`."
            )
        if project.recipe.capture and not trace.captured:
            raise stale_trace(path, trace, "was made before the recipe had [capture]")
        _add_trace(project, selection, trace, path)
    for path in given.values():
        # Read once, since it may be a pipe.
        with reading_record(path, "trace or miss log", "Name a file that kbundle wrote."):
            text = read_text(path)
        if is_miss_log(text):
            _add_requests(project, selection, text, path)
        else:
            _add_trace(project, selection, Trace.read(path, text), path)
    _require_traces(project, [*selection.traces.values()])
    _add_keep_rules(project, selection)
    _add_generic(project, selection)
    if project.recipe.capture:
        selection.captured = demand_of(project, selection.traces, [*given.values()])
        for request in selection.requests:
            selection.captured.add(request, f"miss log on {request.device.id}")
    if not (selection.kept or (selection.captured and selection.captured.needs)):
        raise StaleError(
            f"{project.recipe.path}: nothing was launched and nothing is kept. Add a workload and "
            "run `kbundle replay`, or set `keep` on a kernel."
        )
    return selection


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(file for file in path.rglob("[!.]*") if file.is_file())


def _add_trace(project: Project, selection: Selection, trace: Trace, path: Path) -> None:
    def stale(cause: str) -> StaleError:
        return stale_trace(path, trace, cause)

    if workload := project.recipe.workloads.get(trace.workload):
        if trace.command:
            command = shlex.join(trace.command)
            selection.notes.add(f"Workload {workload.name} was traced as `{command}` instead.")
        elif trace.definition != workload.definition:
            raise stale(f"was made before workloads.{workload.name} changed")
    for item in trace.launches:
        name, target = item.candidate.kernel, item.target
        rules = project.families[name].rules if name in project.families else None
        ordinal = rules.ordinal(item.candidate.params) if rules else None
        subject = f"names {item.candidate} for {target}, which the"
        if not (
            rules
            and target in rules.targets
            and ordinal is not None
            and rules.declares(ordinal, target)
        ):
            raise stale(f"{subject} recipe no longer has")
        if not project.bundle.variant(name, target, ordinal):
            raise stale(f"{subject} compiler now rejects: `kbundle build` shows why")
        selection.kept[name, target, ordinal].add(f"{trace.workload} on {trace.device.id}")
        combination = rules.combination(ordinal)
        selection.uses.add(
            Use(name, trace.device, target, combination, item.bucket, item.specialized)
        )
    for name, then in trace.kernels.items():
        now = (
            project.dispatch_digest(name, trace.device, then.exemptions)
            if name in project.families
            else None
        )
        if not now or now.rules != then.rules:
            raise stale(f"was made under other dispatch rules for {name}")
        if now.winners != then.winners:
            raise stale(f"was made under other tuned winners for {name}")
        if now.obstacles != then.obstacles:
            raise stale(f"passed over candidates of {name} that have changed since")
        selection.exemptions[name] |= then.exemptions
    selection.traces[path] = trace


def _require_traces(project: Project, traces: list[Trace]) -> None:
    for name in project.recipe.workloads:
        for device in project.devices:
            if not any(_stands_for(trace, name, device) for trace in traces):
                raise StaleError(
                    f"{project.recipe.trace_folder} has no trace of workload {name} on "
                    f"{device.id}. Run `kbundle replay --workload {shlex.quote(name)}`."
                )


def _stands_for(trace: Trace, workload: str, device: Profile) -> bool:
    """A trace from real hardware also counts for other devices of its capability."""
    same = trace.device.sm == device.sm if trace.on_device else trace.device == device
    return trace.workload == workload and same


def _add_requests(project: Project, selection: Selection, text: str, path: Path) -> None:
    lines = list(parse_miss_log(text, path))
    own = [(place, request) for place, bundle, request in lines if bundle == project.recipe.name]
    others = listing(sorted({bundle for _, bundle, _ in lines} - {project.recipe.name}))
    if others and not own:
        raise RecordError(
            f"{path} logs only the misses of {others}, and this recipe is {project.recipe.name}. "
            'Leave it out, or correct its "bundle" fields after a rename.'
        )
    skipped = f", and skipped {len(lines) - len(own)} made of {others}" if others else ""
    selection.notes.add(f"Took {len(own)} requests from {path}{skipped}.")
    for place, request in own:
        if isinstance(request, CapturedRequest):
            if not project.recipe.capture:
                raise RecordError(
                    f"{place}: {request.kernel} is a captured kernel, and the recipe has no "
                    "[capture]. Add that table, or remove the line."
                )
            selection.requests.append(request)
            continue
        try:
            if (family := project.families.get(request.kernel)) is None:
                raise KernelMissingError(f"it has no kernel named {request.kernel!r}.")
            choice = choose(project.bundle, Preferences(family, request))
        except (KernelMissingError, ArgumentError) as error:
            cause = str(error).rsplit("\n", 1)[0]
            raise RecordError(
                f"{place}: today's recipe cannot serve this request: {cause}\n"
                "Extend the recipe and run `kbundle build`, or remove that line."
            ) from None
        name, variant = request.kernel, choice.variant
        selection.kept[name, variant.target, variant.ordinal].add(
            f"miss log on {request.device.id}"
        )
        combination = family.rules.combination(variant.ordinal)
        selection.uses.add(
            Use(
                name, request.device, variant.target, combination, choice.bucket, choice.specialized
            )
        )
        selection.exemptions[name] |= Exemptions(frozenset(passed_over(family, choice) or ()))


def _add_keep_rules(project: Project, selection: Selection) -> None:
    for name, spec in project.recipe.kernels.items():
        for target, ordinal, rule in spec.kept():
            if project.bundle.variant(name, target, ordinal):
                reason = "keep = true" if rule.text == "True" else f"keep: {rule.text}"
                selection.kept[name, target, ordinal].add(reason)
            else:
                rejected = candidate_key(spec.rules.candidate(ordinal), target)
                selection.exemptions[name] |= Exemptions(frozenset([rejected]))


def _add_generic(project: Project, selection: Selection) -> None:
    for name, target, ordinal in list(selection.kept):
        spec = project.recipe.kernels[name]
        least = {param: min(spec.rules.params.choices[param]) for param in spec.generic}
        generic = spec.rules.ordinal({**spec.rules.space.values(ordinal), **least})
        if generic is None or generic == ordinal:
            continue
        if project.bundle.variant(name, target, generic):
            selection.kept[name, target, generic].add("generic = true")
