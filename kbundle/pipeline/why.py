"""Explains, for `why`, which workloads and rules keep each of a kernel's candidates."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from kbundle.bundle.reader import Bundle
from kbundle.model.builds import Build, Inputs, from_nearest
from kbundle.model.candidates import Value
from kbundle.model.catalog import Family
from kbundle.model.errors import UsageError
from kbundle.model.rules import Rules
from kbundle.model.targets import Target
from kbundle.pipeline import inputs
from kbundle.pipeline.inspection import Won, winners_of
from kbundle.pipeline.matching import one_match


@dataclass(frozen=True)
class KeptCandidate:
    hash: str
    params: Mapping[str, Value]
    target: Target
    kept_by: list[str]
    wins: list[Won]


@dataclass(frozen=True)
class ChosenConfig:
    device: str
    bucket: Mapping[str, Value]
    config: Mapping[str, Value] | None
    """None if production benchmarks the configs itself."""
    tuned: bool


@dataclass(frozen=True)
class ExplainedBuild:
    device: str
    """The card that the build is for, or else its target. Empty if it has neither."""
    artifacts: list[str]
    """The kind of each artifact."""
    cause: str
    """Why the build has no artifacts, if it has none."""
    difference: str
    """How its inputs differ from the most similar earlier build with the same kinds of artifact."""
    kernels: int
    launched: list[str] | None
    """The symbols of the build's kernels that a dry run launched."""


@dataclass(frozen=True)
class WhyReport:
    kernel: str
    built: int
    candidates: list[KeptCandidate]
    choices: list[ChosenConfig]
    """What was chosen, if this names a decision or an autotuner with no code of its own."""
    builds: list[ExplainedBuild]
    """The host code, or the builds that ship whole, that have this name."""
    uncaptured: list[str]
    """Each cause for which a replay left a kernel of this name to its JIT."""


def why(path: Path, part: str) -> WhyReport:
    """Explain the one kernel, graph or build whose name contains `part`."""
    bundle = Bundle(path)
    if not bundle.pruned:
        raise UsageError(f"{path} is a build, which keeps everything.", "Name the shipped bundle.")
    capture, families = bundle.capture, {family.rules.name: family for family in bundle.families()}
    uncaptured = sorted((capture and capture.uncaptured) or ())
    names = {*families, *(item.kernel for item in uncaptured)}
    names |= {build.name for build in bundle.builds if _is_explained(build)}
    if capture and capture.skips(part) and not any(part in name for name in names):
        raise UsageError(
            f"{path} has no kernel named {part!r}: the recipe's `skip` leaves it to its JIT.",
            "To ship it, remove it from `skip` and run `kbundle ship`.",
        )
    kernel = one_match(path, part, names)
    known = families.get(kernel) or Family(Rules(kernel, ()))
    wins: dict[tuple[str, Target], list[Won]] = {}
    for won in winners_of(known):
        wins.setdefault((won.hash, won.target), []).append(won)
    kept = []
    for variant in bundle.variants(kernel):
        candidate, target = variant.candidate, variant.target
        own_wins = wins.get((candidate.hash, target), [])
        reasons = list(variant.kept_by)
        kept.append(KeptCandidate(candidate.hash, candidate.params, target, reasons, own_wins))
    choices = [
        ChosenConfig(winner.device.id, winner.key.values, winner.config, winner.time_us is not None)
        for winner in (() if known.built else known.winners)
    ]
    causes = [item.cause for item in uncaptured if item.kernel == kernel]
    return WhyReport(kernel, known.built, kept, choices, [*_builds(bundle, kernel)], causes)


def _is_explained(build: Build) -> bool:
    """Whether `why` lists a build. It omits launchers, and answers such as `nvcc --version`."""
    return bool(build.device or build.files or build.cause)


def _builds(bundle: Bundle, name: str) -> Iterator[ExplainedBuild]:
    by_kinds: defaultdict[str, list[Inputs]] = defaultdict(list)
    for build in bundle.builds:
        if build.name == name and _is_explained(build):
            facts = inputs.facts(bundle, build)
            kinds = [item.kind for item in build.files or build.artifacts]
            difference = from_nearest(earlier := by_kinds[str(kinds)], facts, ("above", "here"))
            where = build.device.id if build.device else facts.get("the target", "")
            launched = None if build.launched is None else sorted(build.launched)
            yield ExplainedBuild(where, kinds, build.cause, difference, build.kernels, launched)
            earlier.append(facts)
