"""Works out a ready kernel's parameters: sizes from its code, and types from its name or table."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from kbundle.binaries.cubin import ParameterSlot
from kbundle.compiler.cuda import signatures
from kbundle.model.code import Parameter
from kbundle.model.dtypes import DTYPES
from kbundle.model.errors import RecipeError

NULL = "null"
"""The type of a parameter that is always 0, and that calls leave out."""
_FIXED_SIZES = {"pointer": 8, "tensormap": 128}


def from_symbol(symbol: str, slots: Sequence[ParameterSlot]) -> tuple[Parameter, ...]:
    """Read the parameter types from a mangled name, or leave the parameters untyped.

    The name is trusted only if it fits the code. Numba's names list an array as one parameter,
    where the code takes seven.
    """
    untyped = tuple(Parameter("untyped", f"{s.size} bytes", s.offset, s.size) for s in slots)
    try:
        named = signatures.parameters(symbol, list(slots))
    except ValueError:
        return untyped
    if any(_size(parameter) not in (None, parameter.size) for parameter in named):
        return untyped
    # A name does not tell a struct from an enum, a reference or another's pointer.
    return tuple(replace(p, kind="untyped") if p.kind == "struct" else p for p in named)


def declared(types: Mapping[str, str], found: Sequence[Parameter]) -> tuple[Parameter, ...]:
    """Apply a table's `signature` to the parameters `found`. Raises RecipeError if they differ."""
    if len(types) != len(found):
        raise RecipeError(
            f"{len(types)} types are listed, but the kernel has {len(found)} parameters "
            f"({', '.join(p.type for p in found)}).",
            f'List each in order, with "{NULL}" for one that is always 0, such as the scratch '
            "pointers that Triton adds.",
        )
    return tuple(map(_declared, types, types.values(), found))


def _declared(name: str, spelling: str, found: Parameter) -> Parameter:
    slot = ParameterSlot(found.offset, found.size)
    if spelling == NULL:
        return Parameter("scratch", NULL, slot.offset, slot.size)
    kind, _, multiple = (part.strip() for part in spelling.partition(":16"))
    parameter = signatures.parameter(_as_demangled(kind), slot)
    element = re.sub(r"\bconst\b|\*", "", parameter.type).strip()
    opaque = element in ("void", "char", "struct") or parameter.kind == "tensormap"
    if multiple or not (parameter.dtype or opaque) or kind == "void":
        raise RecipeError(
            f"{name} has the unknown type {spelling!r}.",
            'Write one such as "int", "const half*", "*fp16", "void*", "CUtensorMap", "struct" '
            f'or "{NULL}".',
        )
    if (size := _size(parameter)) not in (None, slot.size):
        raise RecipeError(
            f"{name} is `{spelling}`, of {size} bytes, but the kernel's parameter there has "
            f"{slot.size}.",
            "Correct the type or the order.",
        )
    typed = parameter.dtype and found.dtype and parameter.kind == found.kind
    if typed and parameter.dtype != found.dtype:
        raise RecipeError(
            f"{name} is `{spelling}`, but the kernel's symbol says `{found.type}`.",
            "Correct the type, or the file.",
        )
    if kind == spelling.strip():
        return parameter
    if parameter.kind != "pointer" and "int" not in (parameter.dtype or ""):
        raise RecipeError(
            f"{name} is `{spelling}`, but only a pointer or an integer takes :16.",
            "Remove the :16.",
        )
    return replace(parameter, multiple_of=16)


def _as_demangled(spelling: str) -> str:
    """Convert `*fp16`, Triton's `*kfp16` or `const half *` to the form that `signatures` reads."""
    words = re.sub(r"^\*k", "*const ", spelling).replace("*", " ").split()
    bare = " ".join(word for word in words if word not in ("const", "__restrict__"))
    if "*" not in spelling:
        return "CUtensorMap_st" if bare == "CUtensorMap" else bare
    return bare + " const" * ("const" in words) + "*" * spelling.count("*")


def _size(parameter: Parameter) -> int | None:
    if parameter.kind == "scalar" and parameter.dtype:
        return DTYPES[parameter.dtype].size
    return _FIXED_SIZES.get(parameter.kind)
