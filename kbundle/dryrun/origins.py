"""Python's side of `c/origins.c`, which logs where each kernel of a dry run came from.

The log has nothing of torch's own operators, or of a file that an installed distribution lists.
"""

import ctypes
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kbundle.binaries import host_library

VARIABLE = "KBUNDLE_DRY_ORIGINS"
"""The variable that names the log's folder."""
_MOST_PADDING = 4096


class Event(NamedTuple):
    kind: str
    """A kernel was "loaded" or "launched", a library's launches are "hidden", or a call was
    "refused" in a process that has no torch to report it."""
    text: str
    """The kernel's symbol, the library's name, or what was refused."""
    sha256: str
    path: str
    """The file that held the image. It is empty for an image that came from memory."""


def events(folder: Path) -> set[Event]:
    log = folder / "log"
    *fields, _ = log.read_bytes().decode(errors="replace").split("\0") if log.exists() else [""]
    return {Event(*fields[start : start + 4]) for start in range(0, len(fields) - 3, 4)}


def padded_digests(folder: Path, sha256: str) -> Iterator[str]:
    """Yield the digests that the file of a logged image may have.

    An image in memory does not show how many zeros ended its file, so each amount is tried.
    """
    yield sha256
    if (image := folder / sha256).exists():
        digest = hashlib.sha256(image.read_bytes())
        for _ in range(_MOST_PADDING):
            digest.update(b"\0")
            yield digest.hexdigest()


def log_launches(path: str, host_code: bytes) -> None:
    """Log each kernel of a file whose host code is not run, and so never reaches the driver."""
    from kbundle.dryrun.libraries.assembly import CORE

    try:
        core = ctypes.CDLL(CORE)
    except OSError:  # With no stand-ins there is no log.
        return
    core.dry_origin.restype = ctypes.c_void_p
    for image in host_library.modules(host_code):
        origin = core.dry_origin(os.fsencode(path), image, ctypes.c_size_t(len(image)), False)
        for symbol in host_library.kernels(image):
            core.dry_log(b"launched", symbol.encode(), ctypes.c_void_p(origin))
