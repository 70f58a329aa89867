"""All that some functions can reach by name, outside the packages that torch's keys cover."""

import enum
import functools
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import triton
from torch._library.custom_ops import CustomOpDef

from kbundle.jits.triton.tools import content_of

FORMULAS = ("_abstract_fn", "_backward_fn", "_setup_context_fn")
"""The parts of an operator that are traced into a graph."""
_COVERED = frozenset({"kbundle", "numpy", "sympy", "torch", "triton", *sys.stdlib_module_names})
_PLAIN = (type(None), bool, int, float, str, enum.Enum, triton.Config, triton.language.dtype)
_HOLDERS = (
    (functools.partial, ("func", "args", "keywords")),
    (MethodType | staticmethod | classmethod, ("__func__",)),
    (triton.language.constexpr, ("value",)),
    (triton.runtime.KernelInterface, ("fn", "configs", "keys", "values")),
    (CustomOpDef, FORMULAS),
)


def reached(functions: Iterable[Any]) -> list[str]:
    """The digest of each file of code, and each value that is read. None names a path."""
    found = (_facts(function, (), set()) for function in functions)
    return sorted(filter(None, map(" ".join, found)))


def is_covered(module: object) -> bool:
    return str(module).partition(".")[0] in _COVERED


def _facts(value: Any, names: tuple[str, ...], seen: set[object]) -> Iterator[str]:
    """`names` are all that the function which reads `value` could take from it."""
    if isinstance(value, _PLAIN) or type(value).__name__ == "dtype":
        yield str(value)
        return
    is_scope = isinstance(value, ModuleType | type) or not callable(value)
    if (mark := (id(value), names if is_scope else ())) in seen:
        return
    seen.add(mark)
    if isinstance(value, FunctionType) and not is_covered(value.__globals__.get("__name__")):
        names = tuple(_names(value.__code__))
        yield content_of(value.__code__.co_filename) or ""
    for part in _parts(value, names):
        yield from _facts(part, names, seen)


def _parts(value: Any, names: tuple[str, ...]) -> list[Any]:
    if isinstance(value, tuple | list | dict):
        return [*value.keys(), *value.values()] if isinstance(value, dict) else [*value]
    for kind, attributes in _HOLDERS:
        if isinstance(value, kind):
            return [getattr(value, name, None) for name in attributes]
    own = getattr(value, "__dict__", {})
    wrapped = [own["__wrapped__"]] if "__wrapped__" in own else []
    if isinstance(value, FunctionType):
        if is_covered(value.__globals__.get("__name__")):
            return wrapped
        cells = [cell.cell_contents for cell in value.__closure__ or () if _is_filled(cell)]
        return [*_named(value.__globals__, names), *cells, value.__defaults__, *wrapped]
    if isinstance(value, ModuleType):
        return [] if is_covered(value.__name__) else _named(own, names)
    kind = value if isinstance(value, type) else type(value)
    scopes = [own, *map(vars, kind.__mro__)] if not is_covered(kind.__module__) else []
    entries = (*names, "__init__", "__call__", "forward", "backward")
    return [*wrapped, *(part for scope in scopes for part in _named(scope, entries))]


def _is_filled(cell: CellType) -> bool:
    with suppress(ValueError):
        return cell.cell_contents is not cell
    return False


def _named(scope: Any, names: tuple[str, ...]) -> list[Any]:
    """A cache says how far the program has got, and shapes no graph."""
    kept = (name for name in names if name in scope and name != "__file__")
    return [scope[name] for name in kept if callable(scope[name]) or "cache" not in name.lower()]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
