"""What can stop a bundle from shipping although it was made: its size, and its tuning."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from kbundle.bundle.reader import Bundle
from kbundle.model.candidates import Value
from kbundle.model.captured import Decision
from kbundle.model.code import Variant
from kbundle.model.errors import BundleError, listing
from kbundle.model.recipe import RecipeBase
from kbundle.model.targets import fitting
from kbundle.model.winners import applicable
from kbundle.pipeline.captured.compiling import Compiled
from kbundle.pipeline.project import Project
from kbundle.pipeline.selection import Selection
from kbundle.pipeline.sizes import Share, by_kernel, weigh
from kbundle.tuning.records import describe_bucket, tune_by_of


@dataclass(frozen=True)
class BucketName:
    kernel: str
    device: str
    params: Mapping[str, Value]
    bucket: Mapping[str, Value]

    @classmethod
    def of(cls, decision: Decision) -> "BucketName":
        key = decision.key
        return cls(key.kernel, decision.device.id, key.params, key.values)

    def __str__(self) -> str:
        return f"{describe_bucket(self.kernel, self.params, self.bucket)} on {self.device}"


def untuned(project: Project, selection: Selection) -> list[BucketName]:
    """The buckets that were asked for and have no winner of their own."""
    names = []
    for use in selection.uses:
        family = project.families[use.kernel]
        rules, span = family.rules, family.rules.span(use.combination)
        if use.specialized or not rules.tune.names:
            continue
        if use.bucket not in applicable(family.winners, span, use.device, use.target):
            bucket = dict(zip(tune_by_of(rules), use.bucket, strict=True))
            params = rules.params.values(use.combination)
            names.append(BucketName(use.kernel, use.device.id, params, bucket))
    for decision in selection.captured.decisions.values() if selection.captured else ():
        if decision.time_us is None:
            names.append(BucketName.of(decision))
    return sorted(names, key=str)


def stale(project: Project, shipped: list[Variant]) -> list[BucketName]:
    """The shipped winners whose machine code is not what was raced."""
    by_name = {(variant.candidate, variant.target): variant for variant in shipped}
    names = []
    for result in project.tuning.usable:
        if result.source:
            continue
        # The device may run another target today than the one that was raced.
        targets = fitting(project.families[result.kernel].rules.targets, result.device.sm)
        variant = next(filter(None, (by_name.get((result.candidate, t)) for t in targets)), None)
        if variant is None or result.was_won_by(variant.function):
            continue
        # A result with no `identity` has the build's code, in which batch siblings moved data.
        built = project.bundle.variant(result.kernel, variant.target, variant.ordinal)
        if built is None or not result.was_won_by(built.function):
            names.append(BucketName.of(result.decision()))
    return names


def stale_captured(project: Project, shipped: Compiled) -> list[BucketName]:
    """The winners in use whose machine code is not what was raced."""
    names, compiler = [], f"triton {shipped.toolchain.get('triton')}"
    used = {
        (d.key.series, d.key.bucket, d.device.name): d.candidate
        for kernel in shipped.capture.kernels
        for d in kernel.decisions
    }
    variants = defaultdict(list)
    for item in shipped.capture.variants:
        variants[item.specialization.kernel, item.variant.target].append(item)
    for result in filter(lambda result: result.source, project.tuning.usable):
        key = (decision := result.decision()).key
        if used.get((key.series, key.bucket, result.device.name)) and not any(
            result.stands_for(item.variant.function.code, item.source, compiler)
            for item in variants[result.kernel, result.target]
        ):
            names.append(BucketName.of(decision))
    return names


def tuning_verdict(missing: list[BucketName], outdated: list[BucketName]) -> str | None:
    parts = [
        f"{len(names)} {what} ({listing(map(str, names), most=3)})"
        for what, names in (("untuned", missing), ("stale", outdated))
        if names
    ]
    if not parts:
        return None
    return (
        f"--require-tuned: there are buckets that are not tuned: {' and '.join(parts)}.\n"
        "Run `kbundle tune` on those devices. A bucket needs a real launch to be raced."
    )


def size_verdict(recipe: RecipeBase, bundle: Bundle, previous: Bundle | None) -> str | None:
    if recipe.max_size is None or bundle.size <= recipe.max_size:
        return None
    after = by_kernel(weigh(bundle))
    try:
        before = by_kernel(weigh(previous)) if previous else {}
    except BundleError:
        before = {}
    growth = {key: share.bytes - before.get(key, Share()).bytes for key, share in after.items()}
    if max(growth.values()) <= 0:
        before, growth = {}, {key: share.bytes for key, share in after.items()}
    lines = []
    for (kernel, target), size in sorted(growth.items(), key=lambda item: -item[1])[:8]:
        if size <= 0:
            break
        count = after[kernel, target].candidates
        if before:
            earlier = before.get((kernel, target), Share()).candidates
            change = f"+{size:,} bytes, {earlier} -> {count} candidates"
        else:
            change = f"{size:,} bytes, {count} candidates"
        lines.append(f"  {kernel} for {target}: {change}")
    return "\n".join(
        [
            f"{recipe.path}: max_size is {recipe.max_size:,} bytes and the bundle takes "
            f"{bundle.size:,}. {'What grew' if before else 'The largest'}:",
            *lines,
            "Raise max_size, or ship fewer candidates.",
        ]
    )
