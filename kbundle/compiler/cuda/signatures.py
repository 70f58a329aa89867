"""Reads a kernel's parameter types, as the compiler resolved them.

A cubin gives only sizes, which cannot tell `int` from `float`. So each entry also instantiates a
*probe*: a variable template on the kernel's function type, whose mangled name spells that type.
"""

import ctypes
import re
from functools import cache

from kbundle.binaries.cubin import ParameterSlot
from kbundle.model.code import Kind, Parameter
from kbundle.model.dtypes import dtype_named

_PACKED = {
    "__half2": "float16",
    "__nv_bfloat162": "bfloat16",
    "float3": "float32",
    "float4": "float32",
}
_ADDRESS = re.compile(r"&\((?:[\w:]+ )*([\w:]+(?:<[^()]*>)?)\([^()]*\)\)")
"""Matches a function used as a template argument, which is demangled with its parameters."""


def function_type(entry: str) -> str:
    return f"__kbundle::__kernel<decltype(&*({entry}))>::__type"


def probe(entry: str) -> str:
    return f"__kbundle::__signature<{function_type(entry)}>"


def parameters(symbol: str, slots: list[ParameterSlot]) -> tuple[Parameter, ...]:
    """Read the parameters from a probe's symbol, or from a kernel's if `spells_types` allows.

    Raises ValueError if the symbol cannot be read.
    """
    return tuple(parameter(*pair) for pair in zip(parameter_types(symbol), slots, strict=True))


def parameter_types(symbol: str) -> list[str]:
    """Return the parameter types in a mangled symbol. Raises ValueError if it has no such list."""
    spelled = demangle(symbol).replace("__kbundle::opaque", "struct")
    return split_arguments(spelled[_last_group(spelled) + 1 : spelled.rindex(")")])


def spells_types(symbol: str) -> bool:
    """Whether a kernel's own symbol gives all of its parameter types, so it needs no probe.

    A symbol does not resolve a member type, or tell an enum from a struct.
    """
    if not demangle(symbol).endswith(")"):
        return False
    bare = (re.sub(r"\bconst\b|\bvolatile\b|\*", "", t).strip() for t in parameter_types(symbol))
    return all(name == "void" or name in _PACKED or dtype_named(name) for name in bare)


def entry_name(symbol: str) -> str:
    """Return a symbol's entry: `ns::scale<float, 4>` for `void ns::scale<float, 4>(float*)`."""
    name = _ADDRESS.sub(r"&\1", plain_name(symbol).removeprefix("void "))
    return name[: _last_group(name)] if name.endswith(")") else name


def _last_group(text: str) -> int:
    """Return the position at which the last pair of parentheses opens."""
    depth = 0
    for position in reversed(range(text.rindex(")") + 1)):
        depth += (text[position] == ")") - (text[position] == "(")
        if depth == 0:
            return position
    raise ValueError(text)


def split_arguments(text: str) -> list[str]:
    """Split at the commas that are outside every bracket."""
    pieces, depth = [""], 0
    for character in text:
        if character in "(<[{":
            depth += 1
        elif character in ")>]}":
            depth -= 1
        if character == "," and depth == 0:
            pieces.append("")
        else:
            pieces[-1] += character
    return [piece.strip() for piece in pieces if piece.strip()]


def demangle(symbol: str) -> str:
    if not symbol.startswith("_Z"):
        return symbol
    library = _cxx_runtime()
    if not (address := library.__cxa_demangle(symbol.encode(), None, None, None)):
        return symbol
    try:
        return ctypes.string_at(address).decode()
    finally:
        library.free(ctypes.c_void_p(address))


def plain_name(symbol: str) -> str:
    """Demangle a symbol, and drop the scopes that the compiler added to the source's name."""
    return re.sub(r"\(anonymous namespace\)::|_INTERNAL_\w+::", "", demangle(symbol))


@cache
def _cxx_runtime() -> ctypes.CDLL:
    library = ctypes.CDLL("libstdc++.so.6")
    library.__cxa_demangle.restype = ctypes.c_void_p
    return library


def parameter(spelling: str, slot: ParameterSlot) -> Parameter:
    if spelling.endswith("*") or re.search(r"\(\*\) ?[(\[].*[)\]]$", spelling):
        words = spelling.removesuffix("*").split()
        const = words[-1] == "const" or words[-2:] == ["const", "volatile"]
        element = " ".join(word for word in words if word not in ("const", "volatile"))
        # A `char*` is raw memory, and so is a pointer to a struct that kbundle does not know.
        dtype = None if element == "char" else _PACKED.get(element) or dtype_named(element)
        name = f"const {element}*" if const and "*" not in element else spelling
        return Parameter("pointer", name, slot.offset, slot.size, dtype, const)
    dtype = dtype_named(spelling)
    kind: Kind = "tensormap" if spelling == "CUtensorMap_st" else "scalar" if dtype else "struct"
    return Parameter(
        kind, spelling.replace("CUtensorMap_st", "CUtensorMap"), slot.offset, slot.size, dtype
    )
