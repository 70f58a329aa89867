"""A digest of Triton's own language, which a program may have patched.

A worker takes it of an untouched Triton, so it makes no difference when production is first
looked at. It takes milliseconds once, and after that one `is` for each name.
"""

import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITCallable

from kbundle.jits.triton.reads import Reads
from kbundle.model.encoding import digest

_TRITON = (
    *(f"triton.language.{name}" for name in ("core", "semantic", "standard", "math", "random")),
    *(f"triton.language.extra.{name}" for name in ("libdevice", "cuda.libdevice", "cuda.utils")),
    *("triton.language", "triton.language.target_info", "triton.language.extra.cuda"),
    *("triton.compiler.code_generator", "math", "operator"),
)
_GLUON = "triton.experimental.gluon.language"
_known: dict[bool, tuple[Reads, str]] = {}


def namespaces_digest(is_gluon: bool) -> str:
    if is_gluon not in _known or not _known[is_gluon][0].unchanged():
        gluon = sorted(name for name in list(sys.modules) if is_gluon and name.startswith(_GLUON))
        reads = Reads()
        scopes = [
            (name, vars(sys.modules[name])) for name in (*_TRITON, *gluon) if name in sys.modules
        ]
        marks = [mark for name, scope in scopes for mark in _marks(name, scope, reads)]
        _known[is_gluon] = reads, digest(sorted(marks))[:16]
    return _known[is_gluon][1]


def _marks(owner: str, scope: Any, reads: Reads) -> Iterator[str]:
    """Less what differs from one release of Python to the next."""
    is_tritons = owner.startswith("triton")
    for name, value in list(reads.contents(scope).items()):
        if isinstance(value, FunctionType | JITCallable | property):
            if is_tritons or not _origin(value).startswith("operator"):
                yield f"{owner}.{name}={_origin(value)}"
        elif name.startswith("__"):
            continue
        elif isinstance(value, int | float | str | tl.dtype | tl.constexpr):
            yield f"{owner}.{name}={value}"
        elif isinstance(value, BuiltinFunctionType) and value.__name__ != name:
            yield f"{owner}.{name}={value.__name__}"
        elif isinstance(value, type) and is_tritons:
            yield f"{owner}.{name}={value.__qualname__}"
            if value.__module__ == owner:
                yield from _marks(f"{owner}.{name}", vars(value), reads)


def _origin(value: Any) -> str:
    """By the code itself, since a wrapper copies the names of what it wraps."""
    if isinstance(value, JITCallable | property):
        return _origin(value.fget if isinstance(value, property) else getattr(value, "fn", None))
    if not isinstance(value, FunctionType):
        return ""
    wrapped = _origin(value.__dict__.get("__wrapped__"))
    return f"{value.__globals__.get('__name__')}:{value.__code__.co_qualname} {wrapped}"
