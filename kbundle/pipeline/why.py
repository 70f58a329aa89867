"""`why`: which workloads and rules keep each of a kernel's candidates."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from kbundle.bundle.reader import Bundle
from kbundle.model.builds import Inputs, from_nearest
from kbundle.model.candidates import Value
from kbundle.model.catalog import Family
from kbundle.model.errors import UsageError, suggestion
from kbundle.model.rules import Rules
from kbundle.model.targets import Target
from kbundle.pipeline import inputs
from kbundle.pipeline.inspection import Won, winners_of


@dataclass(frozen=True)
class Kept:
    hash: str
    params: Mapping[str, Value]
    target: Target
    kept_by: list[str]
    wins: list[Won]


@dataclass(frozen=True)
class Chosen:
    device: str
    bucket: Mapping[str, Value]
    config: Mapping[str, Value] | None
    """None where production races."""
    tuned: bool


@dataclass(frozen=True)
class Made:
    device: str
    """Its card, or else its target, if it has either."""
    artifacts: list[str]
    """Their kinds."""
    cause: str
    """Why it has none."""
    difference: str
    """How its inputs differ from those of the nearest of its kind that is listed before it."""
    kernels: int
    launched: list[str] | None
    """The symbols of those kernels that a dry run launched."""


@dataclass(frozen=True)
class WhyReport:
    kernel: str
    built: int
    candidates: list[Kept]
    choices: list[Chosen]
    """Of a decision or an autotuner that has no code under its own name."""
    builds: list[Made]
    """The host code, or the builds that ship whole, that have this name."""


def why(path: Path, kernel: str) -> WhyReport:
    bundle = Bundle(path)
    if not bundle.pruned:
        raise UsageError(f"{path} is a build, which keeps everything.", "Name the shipped bundle.")
    names = {build.name: Family(Rules(build.name, ())) for build in bundle.builds}
    names |= {family.rules.name: family for family in bundle.families()}
    if kernel not in names and len(own := [n for n in names if n.endswith(f".{kernel}")]) == 1:
        (kernel,) = own
    if (known := names.get(kernel)) is None:
        raise UsageError(f"{path} has no kernel named {kernel!r}.", suggestion(kernel, names))
    wins: dict[tuple[str, Target], list[Won]] = {}
    for won in winners_of(known):
        wins.setdefault((won.hash, won.target), []).append(won)
    kept = []
    for variant in bundle.variants(kernel):
        candidate, target = variant.candidate, variant.target
        own_wins = wins.get((candidate.hash, target), [])
        kept.append(Kept(candidate.hash, candidate.params, target, list(variant.kept_by), own_wins))
    choices = [
        Chosen(winner.device.id, winner.key.values, winner.config, winner.time_us is not None)
        for winner in (() if known.built else known.winners)
    ]
    return WhyReport(kernel, known.built, kept, choices, [*_made(bundle, kernel)])


def _made(bundle: Bundle, name: str) -> Iterator[Made]:
    by_kinds: defaultdict[str, list[Inputs]] = defaultdict(list)
    for build in bundle.builds:
        if build.name == name and (build.device or build.files or build.cause):
            facts = inputs.facts(bundle, build)
            kinds = [item.kind for item in build.files or build.artifacts]
            difference = from_nearest(earlier := by_kinds[str(kinds)], facts, ("above", "here"))
            where = build.device.id if build.device else facts.get("the target", "")
            launched = None if build.launched is None else sorted(build.launched)
            yield Made(where, kinds, build.cause, difference, build.kernels, launched)
            earlier.append(facts)
