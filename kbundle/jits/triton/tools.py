"""A `ptxas` or a libdevice that takes the place of Triton's own is known by its content."""

import hashlib
import os
import shutil
from functools import cache
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any

from triton import knobs
from triton.backends.nvidia import compiler

LIBDEVICE = "TRITON_LIBDEVICE_PATH"
OWN_LIBDEVICE = str(Path(compiler.__file__).parent / "lib" / "libdevice.10.bc")


def assembler_for(sm: int, *, is_generated: bool) -> tuple[str | None, dict[str, str]]:
    """A specialization's `assembler` and `files`. Nothing is run."""
    knob = assembler_knob(sm)
    path = vars(knobs.nvidia).get(knob.name) or os.environ.get(knob.key)
    # torch names its own from its first compile on. That must not make a miss of another order.
    if path and path.endswith("/torch/bin/ptxas") and not is_generated:
        path = None
    # Triton too passes over one that is not there.
    if (
        path
        and path != knob.default_path
        and (content := content_of(path := shutil.which(path) or ""))
    ):
        return content, {content: os.path.abspath(path)}
    return "" if os.path.exists(knob.default_path) else None, {}


@cache
def assembler_knob(sm: int) -> Any:
    """Triton has two, and its releases differ in which serves what. Reading one would run it."""
    unread = SimpleNamespace(nvidia=SimpleNamespace(**vars(type(knobs.nvidia))))
    return FunctionType(compiler.get_ptxas.__code__, {"knobs": unread})(sm)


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
