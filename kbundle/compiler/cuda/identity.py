"""What a kernel is, for tuning and `diff`: its code and the data that it reads, and not its batch.

Machine code holds the places of its data in the module, which other kernels move, and none of the
data's values. So those bits are masked, and the PTX speaks for them, under names of our own.
"""

import hashlib
import re

from kbundle.compiler.cubin import Cubin
from kbundle.compiler.cuda.ptx import NAME, Ptx

_NUMBERED = re.compile(r"\$L__|.*_param_\d+$|__local_depot\d|_Z")
_POSITIONS = re.compile(r"^\s*(?:\.loc\b.*|\$L__(?:tmp|func_begin|func_end)\d+:)$", re.MULTILINE)


def identity_of(symbol: str, cubin: Cubin, ptx: Ptx) -> str:
    """Empty for a kernel that refers to no data, since its machine code says everything."""
    constants = cubin.constants(symbol)
    parts = list(ptx.reachable([symbol]))
    names = {name for _, _, own in parts for name in own}
    if not (constants or names & ptx.variables.keys() or names & ptx.externals):
        return ""
    symbols, numbers = {own for own, _, _ in parts}, dict[str, int]()

    def renamed(match: re.Match[str]) -> str:
        if match[0] in symbols or _NUMBERED.match(match[0]):
            return f"@{numbers.setdefault(match[0], len(numbers))}"
        return match[0]

    text = NAME.sub(renamed, _POSITIONS.sub("", "\n".join(own for _, own, _ in parts)))
    code = bytearray(cubin.machine_code(symbol))
    for byte in range(4, 8):  # An instruction has 16 bytes, and these hold a value or an offset.
        code[byte::16] = bytes(len(code[byte::16]))
    return hashlib.sha256(" ".join(text.split()).encode() + code + constants).hexdigest()[:16]
