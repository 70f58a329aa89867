"""Sums a bundle up by JIT and package, for the first screen of `inspect`."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from kbundle.bundle.reader import Bundle
from kbundle.hooks.table import JITS
from kbundle.model.code import Variant
from kbundle.model.targets import Target
from kbundle.pipeline.left_out import LeftOut, left_out

_Row = tuple[str | None, str | None]


@dataclass(frozen=True)
class PackageTotal:
    """What a bundle holds for one JIT and one Python package."""

    jit: str | None
    """None for the kernels that a recipe declares."""
    package: str | None
    """The top-level package or script that defines the kernels. None where no name tells it."""
    kernels: int
    """Includes the kernels inside builds that ship whole."""
    candidates: int
    graphs: int
    builds: int
    """How many builds ship whole, as nvcc's do."""
    bytes: int
    """The compressed size of the machine code and the host code."""


@dataclass(frozen=True)
class Summary:
    devices: list[str]
    """The cards that the workloads were replayed for. Only captured kernels record them."""
    targets: list[Target]
    packages: list[PackageTotal]
    """The largest comes first."""
    left_out: list[LeftOut]
    records_uncaptured: bool
    """False if the bundle is too old to list the kernels that its replay could not capture."""


def summarize(bundle: Bundle, weighed: Sequence[tuple[Variant, int]]) -> Summary:
    """Sum up a bundle, given each of its variants with its share of the bytes."""
    capture = bundle.capture
    targets = {variant.target for variant, _ in weighed}.union(capture.targets if capture else ())
    return Summary(
        devices=sorted({device.id for device in capture.devices}) if capture else [],
        targets=sorted(targets),
        packages=_totals(bundle, weighed),
        left_out=left_out(bundle),
        records_uncaptured=not capture or capture.uncaptured is not None,
    )


def _totals(bundle: Bundle, weighed: Sequence[tuple[Variant, int]]) -> list[PackageTotal]:
    counts: defaultdict[_Row, Counter[str]] = defaultdict(Counter)
    kernels = set()
    for variant, size in weighed:
        name, made = variant.candidate.kernel, variant.specialization
        row = _row_of(made.jit, name) if made else (None, None)
        counts[row].update(candidates=1, bytes=size)
        kernels.add((row, name))
    for row, _ in kernels:
        counts[row]["kernels"] += 1
    for stored in bundle.host_parts:
        whole = [build for build in stored.builds if build.files]
        kinds = [artifact.kind for build in stored.builds for artifact in build.artifacts]
        if stored.part and set(kinds) != {"answer"}:
            counts[_row_of(stored.tool, stored.name)].update(
                kernels=sum(build.kernels for build in whole),
                graphs=kinds.count("graph"),
                builds=len(whole),
                bytes=stored.part.stored,
            )
    columns = "kernels", "candidates", "graphs", "builds", "bytes"
    totals = (PackageTotal(*row, *(own[c] for c in columns)) for row, own in counts.items())
    return sorted(totals, key=lambda total: -total.bytes)


def _row_of(jit: str, name: str) -> _Row:
    """Return the JIT and the package that a captured kernel, graph or build is counted under."""
    if jit == "inductor" or name.startswith(JITS["inductor"].prefix):
        return "inductor", JITS["inductor"].package
    # An nvcc build is named after its output, and not after the package that asked for it.
    package, dot, _ = name.partition(".")
    return jit, package if dot and jit != "nvcc" else None
