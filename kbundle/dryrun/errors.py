"""Raises the errors of a dry run that cannot go on. Every error names the program's line."""

import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import NoReturn

from kbundle.model.errors import DryRunError

listeners: list[Callable[[DryRunError], None]] = []
"""Callbacks that get each error before it is raised, since the program may swallow it."""
zero_listeners: list[Callable[[str], None]] = []
"""Callbacks that get each line of the program that reads made-up values as zeros."""
reads_zeros = False


def check_read(reader: str) -> None:
    """Call this before the program sees a made-up value. Raises unless it has asked for zeros."""
    if is_compiling() and reader != "printing a tensor":
        refuse(
            "give torch.compile a value that it made up, whatever `readback` says, since the value "
            "could end up in a kernel"
        )
    if not reads_zeros:
        fail(
            f"{reader} reads a value that the dry run made up: it comes from a kernel, from "
            "`empty`, or from an operation that the dry run does not compute. A branch on it would "
            "record the wrong kernels.",
            'Set readback = "zeros" on the workload if no launch depends on it, or run '
            "`kbundle replay --on-device`.",
        )
    for listener in zero_listeners:
        listener(_program_line())


def is_compiling() -> bool:
    """Whether this thread is tracing or lowering a graph."""
    guards = sys.modules.get("torch._guards")
    return bool(guards and guards.TracingContext.try_get())


def refuse(what: str) -> NoReturn:
    fail(f"a dry run cannot {what}.", "Run `kbundle replay --on-device`.")


def fail(cause: str, fix: str) -> NoReturn:
    error = DryRunError(f"{_program_line()}: {cause}", fix)
    for listener in listeners:
        listener(error)
    raise error


def _program_line() -> str:
    """Return the file and line of the program that led to the current call.

    Autograd's threads run none of the program's code, so for them this is the line at which the
    main thread waits.
    """
    main = sys._current_frames().get(threading.main_thread().ident or 0)
    return _innermost(sys._getframe()) or _innermost(main) or "torch"


def _innermost(start: FrameType | None) -> str | None:
    """Return the innermost line of a stack that is outside torch and kbundle.

    If that line is in an installed package, the program's own line that led there is added.
    """
    ours = (f"{sys.modules['torch'].__path__[0]}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")
    standard = (f"{sysconfig.get_path('stdlib')}{os.sep}", "<frozen ")
    in_package = None
    for frame, number in traceback.walk_stack(start) if start else ():
        file = frame.f_code.co_filename
        if file.startswith(ours):
            continue
        if "site-packages" in file or "dist-packages" in file:
            in_package = in_package or f"{file}:{number}"
        elif not file.startswith(standard) and not (in_package and file == "<string>"):
            return f"{in_package} (from {file}:{number})" if in_package else f"{file}:{number}"
    return in_package
