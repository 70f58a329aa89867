"""Lists, checks and unpacks a bundle, for `inspect`, `verify` and `extract`."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from kbundle.bundle.host_parts import HostPart
from kbundle.bundle.reader import Bundle
from kbundle.hooks.table import JITS
from kbundle.model.candidates import Candidate, Value, describe_bucket
from kbundle.model.catalog import Family
from kbundle.model.code import Variant
from kbundle.model.encoding import digest
from kbundle.model.targets import Target
from kbundle.pipeline.matching import all_matches
from kbundle.pipeline.overview import Summary, summarize
from kbundle.pipeline.sizes import KernelSize, by_kernel, weigh
from kbundle.system.files import write_file

_SUFFIXES = {"library": "so", "object": "o"}


@dataclass(frozen=True)
class Listed:
    """One candidate for one target, as `inspect` lists it."""

    hash: str
    kernel: str
    params: Mapping[str, Value]
    target: Target
    module: int
    symbol: str
    signature: list[str]
    offsets: list[int]
    registers: int
    static_shared: int
    dynamic_shared: int
    """The dynamic shared memory that every launch needs, if the compiler states it."""
    local: int
    max_threads: int | None
    code: str
    code_bytes: int
    bytes: int
    kept_by: list[str]
    identity: str

    def is_like(self, other: "Listed") -> bool:
        """Whether both have the same code, and are launched in the same way."""
        if self._interface != other._interface:
            return False
        if self.identity and other.identity:
            return self.identity == other.identity
        return (self.code, self.registers) == (other.code, other.registers)

    @property
    def _interface(self) -> object:
        return self.signature, self.static_shared, self.max_threads

    @property
    def shared(self) -> int:
        return self.static_shared + self.dynamic_shared

    @property
    def name(self) -> str:
        return str(Candidate(self.kernel, self.params))

    @classmethod
    def of(cls, variant: Variant, size: int) -> "Listed":
        candidate, function = variant.candidate, variant.function
        return cls(
            hash=candidate.hash,
            kernel=candidate.kernel,
            params=candidate.params,
            target=variant.target,
            module=variant.module,
            symbol=function.symbol,
            signature=[parameter.type for parameter in function.parameters],
            offsets=[parameter.offset for parameter in function.parameters],
            registers=function.registers,
            static_shared=function.static_shared,
            dynamic_shared=function.dynamic_shared,
            local=function.local,
            max_threads=function.max_threads,
            code=function.code,
            code_bytes=function.code_size,
            bytes=size,
            kept_by=list(variant.kept_by),
            identity=function.identity,
        )


@dataclass(frozen=True)
class Won:
    """The config that tuning chose for one bucket on one device."""

    kernel: str
    device: str
    target: Target
    params: Mapping[str, Value]
    bucket: Mapping[str, Value]
    tune: Mapping[str, Value]
    hash: str
    time_us: float | None
    default_us: float | None

    @property
    def subject(self) -> str:
        return describe_bucket(self.kernel, self.params, self.bucket)


@dataclass(frozen=True)
class ListedHostCode:
    jit: str
    name: str
    entries: int
    devices: list[str]
    bytes: int
    keys: str
    """A digest of the inputs. The host code's own bytes differ from one `ship` to the next."""

    @classmethod
    def of(cls, found: HostPart) -> "ListedHostCode":
        builds = [build for build in found.builds if build.artifacts]
        devices = sorted({build.device.id for build in builds if build.device})
        keys, size = digest([b.identity for b in builds]), found.part.stored if found.part else 0
        return cls(found.tool, found.name, len(builds), devices, size, keys[:16])


@dataclass(frozen=True)
class ListedBuilds:
    """The builds of one name that ship whole, as nvcc's do."""

    tool: str
    name: str
    builds: int
    kinds: list[str]
    kernels: int
    launched: int | None
    """How many of those kernels the workloads launched, if a dry run counted them."""
    bytes: int
    unpacked_bytes: int
    keys: str

    @classmethod
    def of(cls, found: HostPart) -> "ListedBuilds":
        builds = [build for build in found.builds if build.files]
        files, counted = [f for b in builds for f in b.files], [b.launched for b in builds]
        return cls(
            tool=found.tool,
            name=found.name,
            builds=len(builds),
            kinds=sorted({file.kind for file in files}),
            kernels=sum(build.kernels for build in builds),
            launched=None if None in counted else sum(len(own or ()) for own in counted),
            bytes=found.part.stored if found.part else 0,
            unpacked_bytes=sum(file.size for file in files),
            keys=digest([build.identity for build in builds])[:16],
        )


@dataclass(frozen=True)
class InspectReport:
    name: str
    pruned: bool
    bytes: int
    cubin_bytes: int
    modules: int
    built: dict[str, int]
    """How many candidates of each kernel the build had."""
    toolchain: Mapping[str, str]
    sizes: list[KernelSize]
    candidates: list[Listed]
    winners: list[Won]
    host_code: list[ListedHostCode]
    builds: list[ListedBuilds]
    host_code_bytes: int
    summary: Summary
    matching: str | None = None
    """The part of a name whose details were asked for. Empty asks for all, and None for none."""


@dataclass(frozen=True)
class VerifyReport:
    bundle: Path
    bytes: int
    sha256: str
    modules: int
    host_code_bytes: int


@dataclass(frozen=True)
class ExtractReport:
    files: list[Path]


def inspect(path: Path) -> InspectReport:
    bundle = Bundle(path)
    weighed, parts, families = weigh(bundle), bundle.parts(), bundle.families()
    return InspectReport(
        name=bundle.name,
        pruned=bundle.pruned,
        bytes=bundle.size,
        cubin_bytes=sum(part.size for part in parts.values()),
        modules=len(parts),
        built={f.rules.name: f.built for f in families},
        toolchain={**_releases(bundle), **bundle.origin.toolchain},
        sizes=list(by_kernel(weighed).values()),
        candidates=[Listed.of(variant, size) for variant, size in weighed],
        winners=[won for family in families for won in winners_of(family)],
        host_code=[ListedHostCode.of(found) for found in _host_code(bundle)],
        builds=[ListedBuilds.of(p) for p in bundle.host_parts if any(b.files for b in p.builds)],
        host_code_bytes=_host_code_bytes(bundle),
        summary=summarize(bundle, weighed),
    )


def narrowed(report: InspectReport, path: Path, part: str) -> InspectReport:
    """Keep only the entries whose names contain `part`. The totals still cover the whole bundle."""
    summary = report.summary
    names = {
        *report.built,
        *(item.name for item in report.host_code),
        *(item.name for item in report.builds),
        *(item.name for item in summary.left_out),
    }
    kept = set(all_matches(path, part, names)) if part else names
    return replace(
        report,
        built={name: count for name, count in report.built.items() if name in kept},
        sizes=[item for item in report.sizes if item.kernel in kept],
        candidates=[item for item in report.candidates if item.kernel in kept],
        winners=[item for item in report.winners if item.kernel in kept],
        host_code=[item for item in report.host_code if item.name in kept],
        builds=[item for item in report.builds if item.name in kept],
        summary=replace(summary, left_out=[item for item in summary.left_out if item.name in kept]),
        matching=part,
    )


def _host_code(bundle: Bundle) -> list[HostPart]:
    return [found for found in bundle.host_parts if any(b.needs_consent for b in found.builds)]


def _host_code_bytes(bundle: Bundle) -> int:
    return sum(found.part.stored for found in _host_code(bundle) if found.part)


def _releases(bundle: Bundle) -> dict[str, str]:
    """Return the releases of the JITs that are not in the toolchain, by distribution name."""
    own = bundle.capture.releases if bundle.capture else {}
    names = {jit: JITS[jit].distributions[0] if jit in JITS else jit for jit in own}
    return {names[jit]: " and ".join(own[jit]) for jit in own if jit not in bundle.origin.toolchain}


def winners_of(family: Family) -> Iterator[Won]:
    """Yield the winners of a kernel's races, and its decisions. A decision has an empty hash."""
    for winner in family.winners:
        if winner.config is not None and (winner.candidate or winner.timings):
            key, times = winner.key, (winner.time_us, winner.default_us)
            about = key.kernel, winner.device.id, winner.target, key.params, key.values
            yield Won(*about, winner.config, winner.candidate or "", *times)


def verify(path: Path) -> VerifyReport:
    bundle = Bundle(path)
    bundle.verify()
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    return VerifyReport(path, bundle.size, sha256, len(bundle.parts()), _host_code_bytes(bundle))


def extract(path: Path, folder: Path) -> ExtractReport:
    """Write each module as a cubin named after its first kernel, and the files of each build."""
    bundle = Bundle(path)
    bundle.verify()
    files: dict[int, Path] = {}
    for variant in bundle.variants():
        name = f"{_plain(variant.candidate.kernel)}.{variant.target}.{variant.module}.cubin"
        files.setdefault(variant.module, folder / name)
    for number, file in files.items():
        _write(file, bytes(bundle.module(number).image))
    whole = {}
    for build in bundle.builds:
        for item in build.files:
            suffix = _SUFFIXES.get(item.kind, item.kind)
            whole[folder / f"{_plain(build.name)}.{_plain(item.sha256[:8])}.{suffix}"] = item
    for file, item in whole.items():
        _write(file, bytes(item.data))
    return ExtractReport([*files.values(), *whole])


def _plain(name: str) -> str:
    """Make a name safe to use as part of a file name."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:100]


def _write(file: Path, data: bytes) -> None:
    if file.is_symlink():
        file.unlink()
    write_file(file, data, durable=False)
