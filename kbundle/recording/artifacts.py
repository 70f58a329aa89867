"""Keeps the inputs and bytes of a trace's builds in one file beside the trace.

That file is a bundle with no kernels. Its name has a digest, so a new one never replaces the one
that the trace on disk still needs.
"""

import base64
import glob
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import zstandard

from kbundle.bundle.host_parts import MAX_HOST_PART, of_version_3
from kbundle.bundle.reader import Bundle
from kbundle.bundle.writer import Contents, write_bundle
from kbundle.model.builds import Artifact, Build
from kbundle.model.encoding import digest, typed
from kbundle.model.errors import RecordError
from kbundle.system.files import replacing

SUFFIX = ".artifacts"


def write_beside(trace: Path, builds: Sequence[Build]) -> str:
    """Write the builds beside a trace, and return the new file's name."""
    name = f"{trace.stem}.{digest([build.to_json() for build in builds])[:8]}{SUFFIX}"
    with replacing(trace.with_name(name)) as file:
        write_bundle(file, Contents(trace.stem, pruned=False, builds=builds))
    return name


def read_beside(trace: Path, name: str, listed: Sequence[Build]) -> list[Build]:
    """Return the builds that a trace lists, with their inputs and bytes."""
    fix = "Copy it along with the trace, or run `kbundle replay`."
    if not (path := trace.parent / Path(name).name).is_file():
        raise RecordError(f"{trace} has its host code in {path.name}, which is not beside it.", fix)
    (bundle := Bundle(path)).verify()
    found = {build.identity: build for build in bundle.builds}
    if any(found.get(build.identity) != build for build in listed):
        raise RecordError(f"{path} is not the file that was written with {trace.name}.", fix)
    return [bundle.with_inputs(found[build.identity]) for build in listed]


def remove_beside(trace: Path, but: str | None = None) -> None:
    for path in trace.parent.glob(f"{glob.escape(trace.stem)}.{'?' * 8}{SUFFIX}"):
        if path.name != but:
            path.unlink(missing_ok=True)


def inside_version_3(entries: Any) -> tuple[Build, ...]:
    """Read the builds of a version 3 trace, which embeds them. Call this in `reading_record`."""
    frames = [base64.b64decode(typed(entry["data"], str)) for entry in typed(entries, list)]
    try:
        if (total := sum(map(zstandard.frame_content_size, frames))) > MAX_HOST_PART:
            raise ValueError(
                f"its host code has {total:,} bytes, and the limit is {MAX_HOST_PART:,}"
            )
        unpacked = map(zstandard.decompress, frames)
        builds = [(of_version_3(e, "", 0), data) for e, data in zip(entries, unpacked, strict=True)]
    except zstandard.ZstdError as error:
        raise ValueError(f"host code does not unpack ({error})") from None
    return tuple(replace(b, artifacts=(Artifact.of(b.artifacts[0].kind, d),)) for b, d in builds)
