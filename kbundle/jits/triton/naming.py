"""Names that are the same in every process, and the error for what has no description."""

import hashlib
import linecache
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from kbundle.jits.names import importable
from kbundle.model.targets import Target

NAME = "triton"
"""Its row of the table."""
target_of = Target.native
"""Triton compiles for the very capability that it finds."""
GENERATED = "inductor"
"""The module of whatever Inductor writes. Its own names for them hash paths and versions."""
_GENERATED_PREFIX = "torch._inductor.runtime.compile_tasks."
_HEURISTICS = re.compile(r"^@triton_heuristics\..*?^(?=@)", re.MULTILINE | re.DOTALL)


class Uncapturable(Exception):
    """A call depends on something that cannot be described, so no bundle can serve it."""

    def __init__(self, message: str, file: str = "", line: int = 0) -> None:
        super().__init__(message)
        self.file, self.line = file, line


def kernel_name(function: Any) -> str:
    """`module.function`, for a jit function, a plain one or a class."""
    name = f"{module_of(function)}.{function.__qualname__.replace('<locals>.', '')}"
    if is_generated(function):
        # Inductor's names repeat from graph to graph.
        return f"{name}_{_text_digest(function.__globals__['__file__'])}"
    return name


def is_generated(function: Any) -> bool:
    return hasattr(function, "__globals__") and str(function.__module__).startswith(
        _GENERATED_PREFIX
    )


@cache
def _text_digest(file: str) -> str:
    """Of a kernel and its helpers, less the decorator that describes the device and the sizes."""
    text = _HEURISTICS.sub("", "".join(linecache.getlines(file)))
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def module_of(definition: Any) -> str:
    scope = getattr(definition, "__globals__", None)
    return module_name(definition.__module__ or "", scope)


def module_name(name: str, scope: Mapping[str, Any] | None = None) -> str:
    return GENERATED if name.startswith(_GENERATED_PREFIX) else importable(name, scope)
