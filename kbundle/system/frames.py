"""Finds the line of a program that led to the code now running."""

import os
import sys

_MACHINERY = ("kbundle", "triton", "torch")


def calling_line() -> tuple[str, int]:
    """The innermost line that is not in kbundle, Triton or torch."""
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _MACHINERY:
        frame = frame.f_back
    return os.path.abspath(frame.f_code.co_filename), frame.f_lineno
