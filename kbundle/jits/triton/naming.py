"""Names Triton's kernels alike in every process, and defines the error `Uncapturable`."""

import hashlib
import linecache
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from kbundle.jits.names import importable
from kbundle.model.targets import Target

NAME = "triton"
"""This JIT's key in `hooks/table.py`."""
target_of = Target.native
"""Returns the target for a compute capability. Triton compiles for exactly the one it finds."""
GENERATED = "inductor"
"""The module name given to all that Inductor generates. Inductor's own module names are hashes of
paths and versions."""
_GENERATED_PREFIX = "torch._inductor.runtime.compile_tasks."
_HEURISTICS = re.compile(r"^@triton_heuristics\..*?^(?=@)", re.MULTILINE | re.DOTALL)


class Uncapturable(Exception):
    """A call depends on something that cannot be described, so no bundle can serve it."""

    def __init__(self, message: str, file: str = "", line: int = 0) -> None:
        super().__init__(message)
        self.file, self.line = file, line


def kernel_name(function: Any) -> str:
    """Return `module.name` for a jit function, a plain function or a class."""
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
    """Return a digest of a generated file, without the decorator that holds device and sizes."""
    text = _HEURISTICS.sub("", "".join(linecache.getlines(file)))
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def module_of(definition: Any) -> str:
    scope = getattr(definition, "__globals__", None)
    return module_name(definition.__module__ or "", scope)


def module_name(name: str, scope: Mapping[str, Any] | None = None) -> str:
    return GENERATED if name.startswith(_GENERATED_PREFIX) else importable(name, scope)
