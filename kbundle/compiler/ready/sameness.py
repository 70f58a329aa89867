"""Tells whether kernels of one name, in several pieces, are the same kernel.

When unsure, it says that they differ. A kernel that may write a variable shares that variable with
the other kernels of its module, so two such kernels are the same only if their modules are.
"""

import re

from kbundle.binaries.cubin import Cubin
from kbundle.compiler.ready.pieces import PTX_KERNEL, Piece, image_of, ptx_text, variables_of

_WRITABLE = re.compile(r"(?<!\S)(?<!\.ptr )\.global\b")
"""Matches a variable's declaration, and not `ld.global` or a parameter's `.ptr .global`."""


def comparison_key(piece: Piece, data: bytes, symbol: str) -> object:
    """Return a value that is equal only for interchangeable kernels. `data` is the piece's file."""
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
    """Return the PTX's words, without the other kernels and the label numbers that they affect."""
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
