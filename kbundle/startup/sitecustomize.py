"""Starts capture in a program that never mentions kbundle, once it imports a JIT or torch.

Python runs this at the start of every process that has this folder on its PYTHONPATH. If a process
has lost or ignores that variable, the installed `kbundle.pth` runs this instead.
"""

import os
import sys
from importlib.machinery import SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _on_import(name: str, has_run: bool) -> None:
    if not (has_run or "KBUNDLE_SESSION" in os.environ):
        return
    try:
        from kbundle.providers.captured.activation import on_import
    except ImportError as error:
        problem = f"{sys.executable} cannot import kbundle ({error}). Install it there."
        if "KBUNDLE_SESSION" in os.environ:
            raise ImportError(problem) from None
        print(f"kbundle: nothing is served: {problem}", file=sys.stderr)
    else:
        on_import(name, has_run)


def _load(folder: str, name: str) -> "Any":
    """Load a module of `hooks` by path, since importing kbundle costs each process milliseconds."""
    module = type(sys)(f"kbundle_{name}")
    module.__file__ = os.path.join(os.path.dirname(folder), "hooks", f"{name}.py")
    SourceFileLoader(module.__name__, module.__file__).exec_module(module)
    return module


def _watch(folder: str) -> "Any":
    (watching := _load(folder, "watching")).watch_imports(_load(folder, "table").JITS, _on_import)
    return watching


def _start(folder: str) -> None:
    watching = _watch(folder)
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
    _start(os.path.dirname(__file__))
elif __name__ == "kbundle.pth" and os.path.dirname(__file__) not in sys.path:
    _watch(os.path.dirname(__file__))
