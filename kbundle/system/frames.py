"""Finds the line of a program that led to the code now running."""

import os
import sys
from pathlib import Path

machinery = {"kbundle", "torch"}
"""The packages whose lines are not the program's. Each JIT joins them as it is captured."""


def calling_line() -> tuple[str, int]:
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in machinery:
        frame = frame.f_back
    return os.path.abspath(frame.f_code.co_filename), frame.f_lineno


def shorten(file: str, folder: Path) -> str:
    """From the folder, for a file inside it."""
    path, root = Path(file).resolve(), folder.resolve()
    return os.path.relpath(path, root) if path.is_relative_to(root) else file
