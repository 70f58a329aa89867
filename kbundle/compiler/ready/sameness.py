"""Tells whether kernels of one name, in several pieces, are the same kernel.

It errs towards "different". A kernel that may write a variable shares it with the other kernels of
its module, so it is the same only where the whole module is.
"""

import re

from kbundle.binaries.cubin import Cubin
from kbundle.compiler.ready.pieces import PTX_KERNEL, Piece, image_of, ptx_text, variables_of

_WRITABLE = re.compile(r"(?<!\S)(?<!\.ptr )\.global\b")
"""Declares a variable, unlike `ld.global` and a parameter's `.ptr .global`."""


def contents(piece: Piece, data: bytes, symbol: str) -> object:
    """Equal for two kernels only if either may stand for the other. `data` is the piece's file."""
    if piece.size:
        return _of_cubin(image_of(piece, data), symbol)
    return _of_ptx(ptx_text(data), symbol)


def _of_cubin(image: bytes, symbol: str) -> object:
    cubin = Cubin(image)
    if any(variable.written for variable in variables_of(cubin)):
        return image
    own = cubin.function(symbol, ()), *cubin.parameter_slots(symbol), cubin.constants(symbol)
    # Machine code does not show which of its module's data and functions a kernel uses.
    constants = tuple((variable.name, variable.size) for variable in variables_of(cubin))
    return own, constants, cubin.initial_values(), *cubin.helpers()


def _of_ptx(text: str, symbol: str) -> object:
    """Its words, less the other kernels, and the numbers that labels take from their order."""
    if not _WRITABLE.search(text):
        for heading in reversed(list(PTX_KERNEL.finditer(text))):
            if heading[1] != symbol:
                text = text[: heading.start()] + text[_end_of_body(text, heading.end()) :]
        text = re.sub(r"\.(?:visible|weak)\b|(?<=\$L__BB)\d+(?=_)", "", text)
    return tuple(text.split())


def _end_of_body(text: str, start: int) -> int:
    depth = 1
    for brace in re.compile(r'"[^"\n]*"|[{}]').finditer(text, start):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if not depth:
            return brace.end()
    return len(text)
