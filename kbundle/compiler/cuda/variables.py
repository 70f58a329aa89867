"""Lists a module's `__device__` and `__constant__` variables, and which of them are written.

The cubin cannot tell a read from a write, so this follows addresses through the PTX. It errs
towards "written": an address that goes anywhere but into a load counts as a write.
"""

import re
from collections.abc import Collection, Iterable

from kbundle.compiler.cuda.ptx import NAME, Ptx
from kbundle.compiler.cuda.signatures import plain_name
from kbundle.model.code import Variable

_INSTRUCTION = re.compile(r"\s*(?:[\w$]+:\s*)*(?:@\S+\s+)?(\w+)\S*\s*(.*)", re.DOTALL)
_TOOLKIT = re.compile(
    r"\$|__(?:unnamed_\d|const_\d|const\$|nv_|cudart_)|_ZT[VIST]"
    r"|_ZZ?NK?(?:St|(?:4cuda|3cub|6thrust|2nv|6nvcuda|18cooperative_groups|9__kbundle)\d)"
)
_INTERNAL = re.compile(r"(\d+)_INTERNAL_")
_ANNOTATED = re.compile(rb"__(?:device|managed)__([^;{]*)")
_BRACKETED = re.compile(rb"\([^()]*\)|\[[^]]*\]|<[^<>]*>|=[^,]*")
_DERIVES = {"mov", "cvta", "add", "sub", "mad", "selp", "and", "or", "cvt"}
_ONLY_READS = {"ld", "ldu", "prefetch", "setp"}


def variables(
    ptx: Ptx, kernels: Collection[str], annotated: Collection[str]
) -> tuple[Variable, ...]:
    """List the variables that the user's source declares.

    NVRTC also emits every constexpr constant, so an unused global variable counts only if its name
    is in `annotated`.
    """
    every = list(ptx.variables.values())
    declared = [match for match in every if not is_toolkit_symbol(match[4])]
    mutable = {match[4] for match in declared if match[1] == "global"}
    initializers = {name for match in every for name in NAME.findall(match[6] or "")}
    written = initializers & mutable
    used = set(written)
    if mutable:
        for symbol, body, names in ptx.reachable([*kernels, *initializers]):
            if ptx.is_function(symbol) and (named := mutable.intersection(names)):
                used |= named
                written |= _escaping(body, named)
    found = []
    for space, letter, bits, symbol, count, _ in (match.groups() for match in declared):
        name = plain_name(symbol)
        if space == "const" or symbol in used or name.rpartition("::")[2] in annotated:
            dtype = None if count else {"f": f"float{bits}", "u": f"uint{bits}"}.get(letter)
            size = int(bits) // 8 * int(count or 1)
            found.append(Variable(name, symbol, size, dtype, space == "const", symbol in written))
    return tuple(sorted(found, key=lambda variable: variable.symbol))


def is_toolkit_symbol(symbol: str) -> bool:
    if scope := _INTERNAL.search(symbol):
        symbol = symbol[: scope.start()] + symbol[scope.end(1) + int(scope[1]) :]
    return bool(_TOOLKIT.match(symbol))


def annotated_names(sources: Iterable[bytes]) -> list[str]:
    """Return the names that a `__device__` or `__managed__` declaration may be declaring."""
    declarations = (text for source in sources for text in _ANNOTATED.findall(source))
    names = {n for text in declarations for n in re.findall(rb"\w+", _BRACKETED.sub(b" ", text))}
    return sorted(name.decode() for name in names)


def _escaping(body: str, names: set[str]) -> set[str]:
    """Return the variables among `names` whose address is used for anything but a read."""
    origins = {name: {name} for name in names}
    text = re.sub(r"^\s*\.loc\b.*|[{}]", " ", body, flags=re.MULTILINE)
    matches = filter(None, map(_INSTRUCTION.match, text.split(";")))
    instructions = [(match[1], NAME.findall(match[2])) for match in matches]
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
