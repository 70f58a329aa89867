"""Gives a program's functions names that are the same in every process."""

import os
import sys
from collections.abc import Mapping
from typing import Any


def name_of(definition: Any) -> str:
    """Return `module.name` for a function or a class."""
    module = importable(definition.__module__ or "", getattr(definition, "__globals__", None))
    return f"{module}.{definition.__qualname__.replace('<locals>.', '')}"


def importable(module: str, scope: Mapping[str, Any] | None = None) -> str:
    """Return a module's name. A script gets the name that importing it would give."""
    if module not in ("__main__", "__mp_main__"):
        return module
    if scope is None:
        scope = getattr(sys.modules.get(module), "__dict__", {})
    if (spec := scope.get("__spec__")) and spec.name != "__main__":
        return str(spec.name)
    stem, _ = os.path.splitext(os.path.basename(scope.get("__file__") or "__main__"))
    return stem


def place_of(function: Any) -> tuple[str, int]:
    return os.path.abspath(function.__code__.co_filename), function.__code__.co_firstlineno
