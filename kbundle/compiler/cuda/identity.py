"""Computes a kernel's identity for tuning and `diff`, from its code and the data that it reads.

The identity must not depend on the other kernels of the batch. Machine code does not hold the
values of the data. It does hold the data's offsets in the module, which other kernels shift, and
even its instructions vary with those offsets. So a kernel that uses data is identified by its PTX,
with normalized names, and by the assembler's version and options.
"""

import re
from dataclasses import replace

from kbundle.binaries.cubin import Cubin
from kbundle.compiler.cuda.ptx import NAME, Ptx
from kbundle.compiler.jobs import Toolchain, Unit
from kbundle.model.code import Function
from kbundle.model.encoding import digest

_NUMBERED = re.compile(r"\$L__|.*_param_\d+$|__local_depot\d|prototype_\d|_Z")
_POSITIONS = re.compile(r"^\s*(?:\.loc\b.*|\$L__(?:tmp|func_begin|func_end)\d+:)$", re.MULTILINE)


def identified(
    function: Function, cubin: Cubin, ptx: Ptx, unit: Unit, tools: Toolchain
) -> Function:
    """Return `function` with an `identity`, unless its machine code alone identifies it."""
    constants, data = cubin.constants(function.symbol), ptx.variables.keys() | ptx.externals
    parts = list(ptx.reachable([function.symbol])) if constants or data else []
    if constants or any(data.intersection(names) for _, _, names in parts):
        assembler = tools.get("nvcc") or tools["nvrtc"], str(unit.target), unit.program.options
        code = [_anonymous(parts), assembler]
    elif function.static_shared:
        code = [function.code]
    else:
        return function
    return replace(function, identity=digest([code, function.static_shared])[:16])


def _anonymous(parts: list[tuple[str, str, list[str]]]) -> str:
    """Join the PTX of `parts`, with symbols and labels numbered in order of appearance."""
    symbols, numbers = {own for own, _, _ in parts}, dict[str, int]()

    def renamed(match: re.Match[str]) -> str:
        if match[0] in symbols or _NUMBERED.match(match[0]):
            return f"@{numbers.setdefault(match[0], len(numbers))}"
        return match[0]

    text = NAME.sub(renamed, _POSITIONS.sub("", "\n".join(own for _, own, _ in parts)))
    return " ".join(text.split())
