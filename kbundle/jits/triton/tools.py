"""A `ptxas` or a libdevice that takes the place of Triton's own is known by its content.

The `ptxas` in torch's wheel is known by its release, since each kind of CPU has its own build.
"""

import hashlib
import os
import re
import shutil
from functools import cache
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any

from triton import knobs
from triton.backends.nvidia import compiler

LIBDEVICE = "TRITON_LIBDEVICE_PATH"
OWN_LIBDEVICE = str(Path(compiler.__file__).parent / "lib" / "libdevice.10.bc")
_TORCHS = "/torch/bin/ptxas"
_RELEASE = re.compile(rb"Cuda compilation tools, release [\d.]+, (V[\d.]+)")


def assembler_for(sm: int, *, is_generated: bool) -> tuple[str | None, dict[str, str]]:
    """A specialization's `assembler` and `files`. Nothing is run."""
    knob = assembler_knob(sm)
    path = vars(knobs.nvidia).get(knob.name) or os.environ.get(knob.key)
    # torch names its own from its first compile on. That must not make a miss of another order.
    if path and path.endswith(_TORCHS) and not is_generated:
        path = None
    # Triton too passes over one that is not there.
    if path and path != knob.default_path and (names := names_of(path := shutil.which(path) or "")):
        return names[0], dict.fromkeys(names, os.path.abspath(path))
    return "" if os.path.exists(knob.default_path) else None, {}


@cache
def assembler_knob(sm: int) -> Any:
    """Triton has two, and its releases differ in which serves what. Reading one would run it."""
    unread = SimpleNamespace(nvidia=SimpleNamespace(**vars(type(knobs.nvidia))))
    return FunctionType(compiler.get_ptxas.__code__, {"knobs": unread})(sm)


def names_of(path: str) -> list[str]:
    """What a bundle may know a tool by, the best first. It is empty if the file cannot be read."""
    if not (content := content_of(path)):
        return []
    release = _release(path, content) if path.endswith(_TORCHS) else None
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
