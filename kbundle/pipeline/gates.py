"""The two gates that can stop a finished bundle from being written: size and tuning."""

from kbundle.bundle.reader import Bundle
from kbundle.model.errors import BundleError, listing
from kbundle.model.recipe import RecipeBase
from kbundle.model.targets import Target
from kbundle.pipeline.sizes import KernelSize, by_kernel, weigh
from kbundle.providers.provider import BucketName

_NONE = KernelSize("", Target(0))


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
    growth = {key: now.bytes - before.get(key, _NONE).bytes for key, now in after.items()}
    if max(growth.values()) <= 0:
        before, growth = {}, {key: own.bytes for key, own in after.items()}
    lines = []
    for (kernel, target), size in sorted(growth.items(), key=lambda item: -item[1])[:8]:
        if size <= 0:
            break
        count = after[kernel, target].candidates
        if before:
            earlier = before.get((kernel, target), _NONE).candidates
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
