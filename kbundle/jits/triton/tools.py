"""Identifies a `ptxas` or a libdevice that replaces Triton's own, by a digest of its content.

The `ptxas` in torch's wheel is identified by its release, since each kind of CPU has its own build.
"""

import hashlib
import os
import re
import shutil
import sys
from functools import cache
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any

from triton import knobs
from triton.backends.nvidia import compiler

LIBDEVICE = "TRITON_LIBDEVICE_PATH"
OWN_LIBDEVICE = str(Path(compiler.__file__).parent / "lib" / "libdevice.10.bc")
_TORCH_PTXAS = "/torch/bin/ptxas"
_RELEASE = re.compile(rb"Cuda compilation tools, release [\d.]+, (V[\d.]+)")


def assembler_for(sm: int, *, is_generated: bool) -> tuple[str | None, dict[str, str]]:
    """Return a specialization's `assembler` and `files`, without running any tool."""
    knob = assembler_knob(sm)
    path = vars(knobs.nvidia).get(knob.name) or os.environ.get(knob.key)
    # torch selects its own ptxas from its first compile on. Ignore that for other kernels, so that
    # compiling in another order causes no miss.
    if path and path.endswith(_TORCH_PTXAS) and not is_generated:
        path = None
    # Triton also ignores a ptxas that does not exist.
    if path and path != knob.default_path and (names := names_of(path := shutil.which(path) or "")):
        return names[0], dict.fromkeys(names, os.path.abspath(path))
    # FlashInfer selects the toolkit's ptxas for Blackwell, and a replica with no toolkit has none.
    is_lacking = not path and "blackwell" in knob.name and "flashinfer.triton" in sys.modules
    return None if is_lacking or not os.path.exists(knob.default_path) else "", {}


@cache
def assembler_knob(sm: int) -> Any:
    """Return the knob that selects `ptxas` for this compute capability.

    Triton has two such knobs, and its releases differ in which serves what. Reading a knob would
    run the tool, so Triton's function is run on the knobs' descriptors.
    """
    unread = SimpleNamespace(nvidia=SimpleNamespace(**vars(type(knobs.nvidia))))
    return FunctionType(compiler.get_ptxas.__code__, {"knobs": unread})(sm)


def names_of(path: str) -> list[str]:
    """Return the names by which a bundle may know a tool, best first, or none if unreadable."""
    if not (content := content_of(path)):
        return []
    release = _release(path, content) if path.endswith(_TORCH_PTXAS) else None
    return [release, content] if release else [content]


@cache
def _release(path: str, content: str) -> str | None:
    found = _RELEASE.search(Path(path).read_bytes())
    return f"ptxas {found[1].decode()}" if found else None


def content_of(path: str) -> str | None:
    try:
        status = os.stat(path)
        return _digest(path, status.st_ino, status.st_size, status.st_ctime_ns)
    except OSError:
        return None


@cache
def _digest(path: str, *status: int) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]
