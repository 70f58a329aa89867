"""Works out what to ship: the union of the traces, the miss logs and the `keep` rules."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kbundle.model.candidates import Bucket
from kbundle.model.devices import Profile
from kbundle.model.errors import ArgumentError, KernelMissingError, RecordError, StaleError
from kbundle.model.requests import is_miss_log, read_miss_log
from kbundle.model.rules import holds
from kbundle.model.targets import Target
from kbundle.model.traces import Basis, Trace
from kbundle.pipeline.project import Project
from kbundle.pipeline.replay import leftover
from kbundle.runtime.dispatch import Preferences, choose, passed_over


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
    excused: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    traces: list[Trace] = field(default_factory=list)


def select(project: Project, extra: Sequence[Path]) -> Selection:
    selection = Selection()
    own = {path.resolve(): path for path in sorted(project.recipe.trace_folder.glob("*.json"))}
    given = {path.resolve(): path for item in extra for path in _files(item)}
    for resolved, path in (own | given).items():
        if resolved in given and is_miss_log(path):
            _add_requests(project, selection, path)
            continue
        trace = Trace.read(path)
        if resolved not in given and (gone := leftover(project, trace)):
            raise StaleError(
                f"{path} is for {gone}, which the recipe no longer has. Run `kbundle replay`."
            )
        _add_trace(project, selection, trace, path)
    _require_traces(project, selection.traces)
    _add_keep_rules(project, selection)
    if not selection.kept:
        raise StaleError(
            f"{project.recipe.path}: nothing was launched and nothing is kept. Add a workload and "
            "run `kbundle replay`, or set `keep` on a kernel."
        )
    return selection


def _files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    else:
        yield from sorted(f for f in path.iterdir() if f.is_file() and f.name[0] != ".")


def _add_trace(project: Project, selection: Selection, trace: Trace, path: Path) -> None:
    def stale(cause: str) -> StaleError:
        words = ["kbundle", "replay", *["--on-device"] * trace.on_device]
        words += ["--workload", trace.workload, *(["--", *trace.command] if trace.command else [])]
        return StaleError(f"{path} {cause}. Run `{shlex.join(words)}`.")

    for item in trace.launches:
        name = item.candidate.kernel
        rules = project.families[name].rules if name in project.families else None
        ordinal = rules.ordinal(item.candidate.params) if rules else None
        if not rules or ordinal is None or not project.bundle.variant(name, item.target, ordinal):
            raise stale(f"names {item.candidate} for {item.target}, which the recipe no longer has")
        selection.kept[name, item.target, ordinal].add(f"{trace.workload} on {trace.device.id}")
        combination = rules.combination(ordinal)
        use = Use(name, trace.device, item.target, combination, item.bucket, item.specialized)
        selection.uses.add(use)
    for name, then in trace.kernels.items():
        family = project.families.get(name)
        now = family and Basis.of(family.rules, family.winners, trace.device)
        if not now or now.rules != then.rules:
            raise stale(f"was made under other dispatch rules for {name}")
        if now.winners != then.winners:
            raise stale(f"was made under other tuned winners for {name}")
        selection.excused[name] |= then.excused
    selection.traces.append(trace)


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


def _add_requests(project: Project, selection: Selection, path: Path) -> None:
    for place, request in read_miss_log(path, project.recipe.name):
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
        selection.excused[name].update(passed_over(family, choice) or ())


def _add_keep_rules(project: Project, selection: Selection) -> None:
    for name, spec in project.recipe.kernels.items():
        for variant in project.bundle.variants(name) if spec.keep else ():
            for rule in spec.keep:
                if holds([rule], variant.candidate.params, variant.target):
                    reason = "keep = true" if rule.text == "True" else f"keep: {rule.text}"
                    selection.kept[name, variant.target, variant.ordinal].add(reason)
