"""Decides what a worker can import itself: Triton, and the pure parts of the standard library."""

import sys
from types import FunctionType
from typing import Any

from triton.runtime.jit import JITCallable

_PURE = {
    *("abc", "bisect", "builtins", "cmath", "collections", "contextlib", "copy", "dataclasses"),
    *("decimal", "enum", "fractions", "functools", "heapq", "inspect", "itertools", "math"),
    *("numbers", "operator", "re", "statistics", "string", "struct", "textwrap", "types"),
    *("typing", "warnings"),
}
"""The pure modules. The results of others, such as `os`, `time` and `random`, are in no digest."""
IMPURE_BUILTINS = {"__import__", "eval", "exec", "globals", "input", "open"}


def is_importable(module: str) -> bool:
    package = module.partition(".")[0]
    return (package == "triton" and module != "triton.knobs") or package.lstrip("_") in _PURE


def is_impure(module: str) -> bool:
    """Whether a module belongs to Python or Triton, and yet its results may vary by process."""
    package = module.partition(".")[0]
    return (package == "triton" or package in sys.stdlib_module_names) and not is_importable(module)


def has_importable_code(value: Any) -> bool:
    """Whether a function's or class's code comes from a module that a worker can import.

    A function is judged by its globals, because `functools.wraps` copies `__module__`.
    """
    if isinstance(value, JITCallable):
        return has_importable_code(getattr(value, "fn", None))
    if not isinstance(value, FunctionType):
        return is_importable(getattr(value, "__module__", None) or "")
    wrapped = vars(value).get("__wrapped__")
    own = is_importable(value.__globals__.get("__name__", ""))
    return own and (wrapped is None or has_importable_code(wrapped))


def import_path(value: Any) -> str | None:
    """Return `module:name` for a function or class that a worker can import, or else None."""
    if not has_importable_code(value):
        return None
    module, name = value.__module__, getattr(value, "__qualname__", None) or ""
    if module == "builtins" and name in IMPURE_BUILTINS:
        return None
    if _find(module, name) is value:
        return f"{module}:{name}"
    # Gluon wraps Triton's functions under their own names.
    for module in sorted(m for m in list(sys.modules) if m.startswith("triton.")):
        if _find(module, name) is value:
            return f"{module}:{name}"
    return None


def _find(module: str, name: str) -> Any:
    found = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found
