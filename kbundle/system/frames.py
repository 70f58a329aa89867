"""Finds the line of a program that led to the code now running."""

import os
import sys
import threading
import traceback
import warnings
from pathlib import Path
from types import FrameType

from kbundle.model.warning import warning

_STANDARD = (os.path.dirname(threading.__file__), "<frozen ")
library_packages = {"kbundle", "torch"}
"""The packages whose lines are not the program's. Each JIT joins them as it is captured."""


def calling_line() -> tuple[str, int]:
    """Return the file and line of the innermost frame that is the program's own.

    On a thread that runs none of the program's code, such as autograd's, this uses the main
    thread's stack.
    """
    here, main = sys._getframe(), sys._current_frames().get(threading.main_thread().ident or 0)
    frames = (frame for start in (here, main) if start for frame, _ in traceback.walk_stack(start))
    frame = next(filter(_is_program_frame, frames), here)
    return os.path.abspath(frame.f_code.co_filename), frame.f_lineno


def warn(name: str, text: str) -> None:
    """Issue a named `RuntimeWarning` at the program's own line."""
    warnings.warn_explicit(f"kbundle: {warning(name, text)}", RuntimeWarning, *calling_line())


def _is_program_frame(frame: FrameType) -> bool:
    """Whether a frame is the program's own. Generated code has no file, and does not count."""
    package, file = str(frame.f_globals.get("__name__")).partition(".")[0], frame.f_code.co_filename
    if package in library_packages or (
        package in sys.stdlib_module_names and file.startswith(_STANDARD)
    ):
        return False
    return package == "__main__" or os.path.exists(file)


def shorten(file: str, folder: Path) -> str:
    """Return a file's path relative to `folder` if it is inside that, and otherwise unchanged."""
    path, root = Path(file).resolve(), folder.resolve()
    return os.path.relpath(path, root) if path.is_relative_to(root) else file
