"""A module's `__device__` and `__constant__` variables, and which of them its kernels write.

The cubin cannot tell a read from a write, so this follows addresses through the PTX. It errs
towards "written": an address that goes anywhere but into a load counts as a write.
"""

import re
from collections.abc import Collection

from kbundle.compiler.cuda.signatures import demangle
from kbundle.model.code import Variable

_DECLARATION = re.compile(
    r"^(?:\.(?:visible|weak|common) )?\.(global|const) (?:\.attribute\(\S+\) )?\.align \d+ "
    r"\.([a-z])(\d+) ([\w$]+)(?:\[(\d+)\])?(?: = (.*))?;$",
    re.MULTILINE,
)
_BODY = re.compile(r"^[.\w ]*\.(entry|func)\s+([\w$]*)[^{;]*^\{(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"\s*(?:[\w$]+:\s*)*(?:@\S+\s+)?(\w+)\S*\s*(.*)", re.DOTALL)
_NAME = re.compile(r"[%A-Za-z_$][\w$]*")
_TOOLKIT = re.compile(
    r"\$|__(?:unnamed_|const_?|nv_|cudart_)"
    r"|_ZZ?N(?:\d+_INTERNAL\w*?)?(?:4cuda|3cub|6thrust|2nv|18cooperative_groups|9__kbundle)\d"
)
_DERIVES = {"mov", "cvta", "add", "sub", "mad", "selp", "and", "or", "cvt"}
_ONLY_READS = {"ld", "ldu", "prefetch", "setp"}


def variables(ptx: str, kernels: Collection[str]) -> tuple[Variable, ...]:
    declared = [m for m in _DECLARATION.finditer(ptx) if not _TOOLKIT.match(m[4])]
    mutable = {match[4] for match in declared if match[1] == "global"}
    written = {name for match in declared for name in _NAME.findall(match[6] or "")} & mutable
    for kind, name, body in _BODY.findall(ptx) if mutable else ():
        if kind == "func" or name in kernels:
            written |= _escaping(body, mutable)
    found = []
    for space, letter, bits, symbol, count, _ in (match.groups() for match in declared):
        dtype = None if count else {"f": f"float{bits}", "u": f"uint{bits}"}.get(letter)
        name = re.sub(r"\(anonymous namespace\)::|_INTERNAL\w*::", "", demangle(symbol))
        size = int(bits) // 8 * int(count or 1)
        found.append(Variable(name, symbol, size, dtype, space == "const", symbol in written))
    return tuple(sorted(found, key=lambda variable: variable.symbol))


def _escaping(body: str, names: set[str]) -> set[str]:
    origins = {name: {name} for name in names if name in body}
    if not origins:
        return set()
    text = re.sub(r"//.*|^\s*\.loc\b.*|[{}]", " ", body, flags=re.MULTILINE)
    matches = filter(None, map(_INSTRUCTION.match, text.split(";")))
    instructions = [(match[1], _NAME.findall(match[2])) for match in matches]
    growing = True
    while growing:
        growing = False
        for operation, operands in instructions:
            if operation in _DERIVES and operands:
                sources = {name for operand in operands[1:] for name in origins.get(operand, ())}
                if sources - origins.get(operands[0], set()):
                    origins.setdefault(operands[0], set()).update(sources)
                    growing = True
    return {
        name
        for operation, operands in instructions
        if operation not in _DERIVES and operation not in _ONLY_READS
        for operand in operands
        for name in origins.get(operand, ())
    }
