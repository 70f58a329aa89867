"""Starts capture in a program that never mentions kbundle, once it imports Triton or torch.

Python runs this at the start of every process that has this folder on its PYTHONPATH.
"""

import os
import sys
from importlib.machinery import SourceFileLoader


def _on_import(name: str, has_run: bool) -> None:
    if not (has_run or "KBUNDLE_SESSION" in os.environ):
        return
    try:
        from kbundle.capture.activation import on_import
    except ImportError as error:
        problem = f"{sys.executable} cannot import kbundle ({error}). Install it there."
        if "KBUNDLE_SESSION" in os.environ:
            raise ImportError(problem) from None
        print(f"kbundle: nothing is served: {problem}", file=sys.stderr)
    else:
        on_import(name, has_run)


def _start() -> None:
    # By its path, since importing the package would cost every process some milliseconds.
    folder, watching = os.path.dirname(__file__), type(sys)("kbundle_watching")
    watching.__file__ = os.path.join(os.path.dirname(folder), "hooks", "watching.py")
    SourceFileLoader(watching.__name__, watching.__file__).exec_module(watching)
    watching.watch_imports(_on_import)
    # The program gets the `sys.path` that it would have had, and its own `sitecustomize`.
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    if watching.find("sitecustomize", None):
        # Python expects to find some module under this name afterwards, even on failure.
        this = sys.modules.pop("sitecustomize")
        try:
            __import__("sitecustomize")
        finally:
            sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    _start()
