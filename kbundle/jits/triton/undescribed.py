"""Detects state that a kernel's description leaves out, and that could still shape its code.

Such a kernel is served only if Triton's front end gives the same IR for it as in the worker.
"""

import enum
import functools
import linecache
import warnings
from types import CodeType, FunctionType
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITCallable

from kbundle.jits.triton.imports import is_importable
from kbundle.jits.triton.scanning import nested_code

_OF_A_JIT_FUNCTION = {*vars(tl.sum), "CompiledKernel", "compile", "ASTSource"}
_OF_AN_ENUM = {"_value_", "_name_", "__objclass__", "_sort_order_", "_inverted_"}


def has_undescribed_state(value: Any) -> bool:
    kind, names = type(value), vars(value).keys()
    if isinstance(value, JITCallable):
        return any(not name.startswith("_kbundle") for name in names - _OF_A_JIT_FUNCTION)
    if isinstance(value, enum.Enum):
        return bool(names - _OF_AN_ENUM)
    if isinstance(value, tuple | functools.partial):
        return bool(names)
    cached = (isinstance(getattr(kind, name, None), functools.cached_property) for name in names)
    return not is_importable(kind.__module__) and any(cached)


def lines_of(function: FunctionType) -> tuple[list[str], bool]:
    """Return the lines of a function's file, and whether its code was compiled from them.

    They may differ: Python may have cached the file before a reload, or read it only now, after an
    edit.
    """
    file = function.__code__.co_filename
    if function.__code__ not in _compiled("".join(linecache.getlines(file, function.__globals__))):
        linecache.checkcache(file)
    lines = linecache.getlines(file, function.__globals__)
    return lines, function.__code__ in _compiled("".join(lines))


@functools.lru_cache(maxsize=64)
def _compiled(text: str) -> set[CodeType]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return set(nested_code(compile(text, "", "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        return set()
