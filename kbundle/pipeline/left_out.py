"""Lists what a bundle does not hold, which production must compile or trace, or go without."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from kbundle.bundle.reader import Bundle
from kbundle.hooks.table import JITS
from kbundle.model.builds import Build

_NO_HOST_CODE = "the recipe's [capture] table does not set `host_code = true`"
_OLD_FORMAT = "it was shipped in format version 3, whose keys left out some of what tracing reads"
_REJECTED = "the compiler rejected them, or the device cannot launch them"


@dataclass(frozen=True)
class LeftOut:
    kind: Literal["skipped", "uncaptured", "traced", "rejected", "unused"]
    name: str
    """The name of a kernel, graph or build, or a pattern of `skip`, or else a description."""
    cause: str
    candidates: int | None = None
    """How many of the kernel's candidates were rejected, where the bundle says."""


def left_out(bundle: Bundle) -> list[LeftOut]:
    found = *_skipped(bundle), *_uncaptured(bundle), *_traced(bundle), *_unshipped(bundle)
    return list(dict.fromkeys(found))


def _skipped(bundle: Bundle) -> Iterator[LeftOut]:
    for pattern in bundle.capture.skip if bundle.capture else ():
        yield LeftOut("skipped", pattern, "the recipe's `skip` leaves them to their JIT")


def _uncaptured(bundle: Bundle) -> Iterator[LeftOut]:
    recorded = sorted((bundle.capture and bundle.capture.uncaptured) or ())
    yield from (LeftOut("uncaptured", item.kernel, item.cause) for item in recorded)
    # A failed nvcc build is also stored as a build, with a vaguer cause.
    explained = {item.kernel for item in recorded}
    for build in bundle.builds:
        if build.cause and not build.device and build.name not in explained:
            yield LeftOut("uncaptured", build.name, build.cause)


def _traced(bundle: Bundle) -> Iterator[LeftOut]:
    if bundle.capture and not bundle.capture.host_code:
        if any(name.startswith(JITS["inductor"].prefix) for name in bundle.kernels("captured")):
            yield LeftOut("traced", "every graph of torch.compile", _NO_HOST_CODE)
        if "tilelang" in bundle.origin.toolchain:
            yield LeftOut("traced", "every kernel of TileLang", _NO_HOST_CODE)
    for build in bundle.builds:
        if build.cause and build.device:
            yield LeftOut("traced", build.name, build.cause)
        elif _is_too_old_to_serve(build):
            yield LeftOut("traced", build.name, _OLD_FORMAT)


def _is_too_old_to_serve(build: Build) -> bool:
    return build.tool in ("inductor", "cute") and any(
        artifact.kind == "version 3" for artifact in build.artifacts
    )


def _unshipped(bundle: Bundle) -> Iterator[LeftOut]:
    shipped = {variant.candidate.kernel for variant in bundle.variants(tags=["candidate"])}
    for family in bundle.families():
        name = family.rules.name
        if count := len(family.exemptions.unusable_candidates):
            yield LeftOut("rejected", name, _REJECTED, count)
        elif not (family.captured or family.built):
            yield LeftOut("rejected", name, "no candidate was built: `kbundle build` shows why")
        elif not (family.captured or name in shipped):
            yield LeftOut("unused", name, "no workload launches them and no rule keeps them")
