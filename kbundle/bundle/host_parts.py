"""Stores builds in a bundle: the artifacts of all builds with one name share a compressed part."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, groupby
from typing import Any, NamedTuple

from kbundle.bundle.format import Key, Part
from kbundle.model.builds import Artifact, Build
from kbundle.model.code import StoredImage
from kbundle.model.devices import Profile
from kbundle.model.encoding import typed
from kbundle.model.records import decoded

MAX_HOST_PART = 1 << 30
MAX_HOST_TOTAL = 2 << 30
"""The limit for all host parts together, unpacked."""
_BASE_SIZE = 1 << 17
"""The ideal size of a dictionary: large enough to help, and quick to unpack before each part."""


@dataclass(frozen=True)
class HostPart:
    tool: str
    name: str
    builds: list[Build]
    """The builds come without their inputs, which are read only to explain a difference."""
    part: Part | None
    """None if no build has an artifact."""

    @classmethod
    def read(cls, key: Key, data: Any, unpack: Callable[[Part, Part | None], bytes]) -> "HostPart":
        """Decode a `host` record. `unpack` takes a part, and the part that is its dictionary."""
        tool, name = typed(key[1], str), typed(key[2], str)
        part, base = (data[field] and Part.from_json(data[field]) for field in ("part", "base"))
        if "entries" in data:
            named = ((e | {"jit": tool, "name": name}, e["size"]) for e in data["entries"])
            builds = [of_version_3(entry, f"#{n}", size) for n, (entry, size) in enumerate(named)]
        else:
            builds = [Build.from_json(b | {"tool": tool, "name": name}) for b in data["builds"]]
        sizes = {item.sha256: item.size for item in _artifacts(builds)}
        if sum(sizes.values()) != (part.size if part else 0):
            raise ValueError(f"the artifacts of {name} do not fill their part")
        starts = dict(zip(sizes, accumulate([0, *sizes.values()]), strict=False))

        def read(item: Artifact) -> bytes:
            return unpack(part, base)[(start := starts[item.sha256]) : start + item.size]

        for number, build in enumerate(builds):
            stored = (
                replace(a, data=StoredImage(a.size, partial(read, a))) for a in build.artifacts
            )
            builds[number] = replace(build, artifacts=tuple(stored))
        return cls(tool, name, builds, part)


def of_version_3(entry: Any, sha256: str, size: int) -> Build:
    """Convert a host code entry of format version 3 to a build, with a key and no inputs.

    An entry with no device is a launcher, and its key is its kernel's digest.
    """
    device = decoded(Profile | None, entry["device"])
    tool, name, key, variant = (typed(entry[f], str) for f in ("jit", "name", "key", "variant"))
    artifact = Artifact("version 3" if device else "launcher", sha256, typed(size, int))
    return Build(
        tool, name, key, device=device, variant=variant, code=variant, artifacts=(artifact,)
    )


class HostRecord(NamedTuple):
    key: Key
    builds: list[Any]
    data: bytes


def host_records(builds: Iterable[Build]) -> Iterator[list[HostRecord]]:
    """Yield each tool's records, starting with the best compression dictionary for the others.

    One tool's artifacts are much alike, so they compress well against each other.
    """
    ordered = sorted((build for build in builds if build.artifacts or build.cause), key=_key)
    for _, own in groupby(ordered, key=lambda build: build.tool):
        records = (_record(key, list(named)) for key, named in groupby(own, key=_key))
        yield sorted(records, key=lambda r: (not r.data, abs(len(r.data) - _BASE_SIZE)))


def input_records(builds: Iterable[Build]) -> Iterator[tuple[Key, Any]]:
    unique = {(b.tool, b.name, b.key): b.inputs for b in builds if b.inputs}
    return ((["inputs", *place], inputs) for place, inputs in unique.items())


def _key(build: Build) -> Key:
    return ["host", build.tool, build.name]


def _artifacts(builds: Iterable[Build]) -> Iterable[Artifact]:
    """Return each distinct artifact, in the order in which the part stores them."""
    return {item.sha256: item for build in builds for item in build.artifacts}.values()


def _record(key: Key, builds: list[Build]) -> HostRecord:
    apart = ("tool", "name", "inputs")
    listed = [{k: v for k, v in build.to_json().items() if k not in apart} for build in builds]
    return HostRecord(key, listed, b"".join(bytes(item.data) for item in _artifacts(builds)))
