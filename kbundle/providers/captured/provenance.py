"""Accounts for every kernel of a dry run: it is shipped, or is an installed package's, or is named.

A kernel is known by the digest of its image's origin. Its symbol would not do, since a stale
kernel in a warm cache has the same symbol as the one that is shipped.
"""

import base64
import importlib.metadata
import re
from functools import cache
from pathlib import Path

from kbundle.dryrun import origins
from kbundle.recording.journal import Journal, entry, of_kind, read_journals

_FOLDER = "origins"
_IF_WARM = "empty that cache, or point it elsewhere in the workload's `env`."
_FOREIGN = (
    "it is loaded at run time by something that kbundle does not capture, such as NVRTC, torch's "
    "jiterator, or the JIT of a kernel that `skip` lists by its Python name. If a library read it "
    f"from a warm cache of its own, {_IF_WARM}"
)


def environment(scratch: Path) -> dict[str, str]:
    """The variables under which a dry workload logs where its kernels come from."""
    (folder := scratch / _FOLDER).mkdir(exist_ok=True)
    return {origins.VARIABLE: str(folder)}


def note_refusals(scratch: Path) -> None:
    """Journal what was refused in the processes that had no torch to report it."""
    for event in origins.events(scratch / _FOLDER):
        if event.kind == "refused":
            text = f"a dry run cannot {event.text}. Run `kbundle replay --on-device`."
            Journal(scratch).add(entry("refused", text=text))


def conclude(scratch: Path) -> None:
    """Once the workload has ended, journal each kernel that is left out, and each that launched."""
    if not (events := origins.events(scratch / _FOLDER)):
        return
    journal, accounted = Journal(scratch), _accounted_for(scratch)
    installed = cache(_installed_digests)

    @cache
    def file_of(sha256: str) -> str | None:
        """The digest of the shipped or installed file that has these bytes, if there is one."""
        for digest in origins.padded_digests(scratch / _FOLDER, sha256):
            if digest in accounted:
                return digest
        candidates = origins.padded_digests(scratch / _FOLDER, sha256)
        return next((digest for digest in candidates if _as_in_record(digest) in installed()), None)

    for event in sorted(events):
        if event.kind == "refused":
            continue
        if (file := file_of(event.sha256)) is None:
            journal.add(entry("left", kernel=event.text, cause=_cause(event.path, scratch)))
        elif event.kind == "launched":
            journal.add(entry("launched", sha256=file, symbol=event.text))


def _cause(path: str, scratch: Path) -> str:
    # The caches in `scratch` began empty, and their paths mean nothing after the run.
    if not path or Path(path).is_relative_to(scratch.resolve()):
        return _FOREIGN
    return (
        f"it comes from {path}, which no installed package lists and no captured build made. If "
        f"that is in a library's own warm cache, {_IF_WARM} If you build it ahead of time, deploy "
        "it with the program."
    )


def _accounted_for(scratch: Path) -> set[str]:
    """What is shipped, or is already named as a build that is left out."""
    entries = [*read_journals(scratch)]
    artifacts = (made for item in of_kind("build", entries) for made in item["build"].artifacts)
    named = (digest for item in of_kind("named", entries) for digest in item["digests"])
    modules = (item["sha256"] for item in of_kind("module", entries))
    return {*modules, *named, *(made.sha256 for made in artifacts)}


def _installed_digests() -> set[str]:
    """A package may read a cubin of its own and load it from memory, where it has no path."""
    records = (item.read_text("RECORD") or "" for item in importlib.metadata.distributions())
    return {digest for record in records for digest in re.findall(r",sha256=([\w-]+)", record)}


def _as_in_record(sha256: str) -> str:
    return base64.urlsafe_b64encode(bytes.fromhex(sha256)).decode().rstrip("=")
