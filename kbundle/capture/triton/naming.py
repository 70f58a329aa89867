"""Names that are the same in every process, and the error for what has no description."""

import os
import sys
from collections.abc import Mapping
from typing import Any


class Uncapturable(Exception):
    """A call depends on something that cannot be described, so no bundle can serve it."""

    def __init__(self, message: str, file: str = "", line: int = 0) -> None:
        super().__init__(message)
        self.file, self.line = file, line


def kernel_name(function: Any) -> str:
    """`module.function`, for a jit function, a plain one or a class."""
    return f"{module_of(function)}.{function.__qualname__.replace('<locals>.', '')}"


def module_of(definition: Any) -> str:
    scope = getattr(definition, "__globals__", None)
    return module_name(definition.__module__ or "", scope)


def module_name(name: str, scope: Mapping[str, Any] | None = None) -> str:
    """A script has the name that importing it would give."""
    if name not in ("__main__", "__mp_main__"):
        return name
    if scope is None:
        scope = getattr(sys.modules.get(name), "__dict__", {})
    if (spec := scope.get("__spec__")) and spec.name != "__main__":
        return str(spec.name)
    stem, _ = os.path.splitext(os.path.basename(scope.get("__file__") or "__main__"))
    return stem
