"""Digests Triton's own language and back end, to detect that a program has patched them.

A worker digests an untouched Triton, so it does not matter when production first does. A digest
takes milliseconds the first time, and after that one `is` test for each name.
"""

import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, CellType, FunctionType
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITCallable

from kbundle.jits.triton.reads import Reads
from kbundle.model.encoding import digest

_TRITON = (
    *(f"triton.language.{name}" for name in ("core", "standard", "math", "random")),
    *(f"triton.language.extra.{name}" for name in ("libdevice", "cuda.libdevice", "cuda.utils")),
    *("triton.language", "triton.language.target_info", "triton.language.extra.cuda"),
    *("math", "operator"),
)
_FRONT_END = ("triton.language.semantic", "triton.compiler.code_generator")
_GLUON = "triton.experimental.gluon.language"
_BACK_END = ("triton.backends.nvidia.compiler",)
_PLAIN = int | float | str | tl.dtype | tl.constexpr
_STANDARD = ("abc:", "dataclasses:", "functools:", "inspect:", "operator:", "reprlib:", "typing:")
_DEPTH = 4
_known: dict[tuple[str, ...], tuple[Reads, str]] = {}


def language_digest(is_gluon: bool) -> str:
    """Return a digest of Triton's language, followed by one of its front end.

    The second is left off while the front end has not been imported, and so cannot have been
    patched.
    """
    gluon = (
        sorted(name for name in list(sys.modules) if name.startswith(_GLUON)) if is_gluon else ()
    )
    is_imported = any(name in sys.modules for name in _FRONT_END)
    return _digest((*_TRITON, *gluon)) + (_digest(_FRONT_END) if is_imported else "")


def back_end_digest() -> str:
    return _digest(_BACK_END)


def _digest(modules: tuple[str, ...]) -> str:
    if modules not in _known or not _known[modules][0].unchanged():
        reads, loaded = Reads(), (name for name in modules if name in sys.modules)
        marks = [mark for name in loaded for mark in _marks(name, vars(sys.modules[name]), reads)]
        _known[modules] = reads, digest(sorted(marks))[:16]
    return _known[modules][1]


def _marks(owner: str, scope: Any, reads: Reads) -> Iterator[str]:
    """Yield a line for each name in a scope, except what differs between releases of Python."""
    is_tritons = owner.startswith("triton")
    for name, value in list(reads.contents(scope).items()):
        if isinstance(value, FunctionType | JITCallable | property | staticmethod):
            if not (origin := _origin(value, reads)).startswith(_STANDARD):
                yield f"{owner}.{name}={origin}"
        elif not isinstance(name, str) or name.startswith("__"):
            continue
        elif isinstance(value, _PLAIN):
            yield f"{owner}.{name}={value}"
        elif isinstance(value, BuiltinFunctionType) and value.__name__ != name:
            yield f"{owner}.{name}={value.__name__}"
        elif isinstance(value, type) and is_tritons:
            yield f"{owner}.{name}={value.__qualname__}"
            if value.__module__ == owner:
                yield from _marks(f"{owner}.{name}", vars(value), reads)
        elif name == "builtin_namespace":
            yield from _marks(f"{owner}.{name}", value, reads)


def _origin(value: Any, reads: Reads, depth: int = _DEPTH) -> str:
    """Identify a value. A function is known by its code, since a wrapper copies its names."""
    if isinstance(value, JITCallable):
        return str(reads.attribute(value, "_src"))
    if isinstance(value, property | staticmethod):
        return _origin(
            getattr(value, "fget", None) or getattr(value, "__func__", None), reads, depth
        )
    if not (isinstance(value, FunctionType) and depth):
        return (
            str(value) if isinstance(value, _PLAIN) or hasattr(type(value), "__members__") else ""
        )
    defaults = value.__defaults__ and reads.attribute(value, "__defaults__")
    parts = [*(defaults or ()), *(_contents(cell) for cell in value.__closure__ or ())]
    inner = " ".join([_origin(part, reads, depth - 1) for part in parts])
    return f"{value.__globals__.get('__name__')}:{value.__code__.co_qualname}({inner})"


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
