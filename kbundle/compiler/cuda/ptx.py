"""Parses the outline of a module's PTX: its variables, and what each function refers to."""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property

NAME = re.compile(r"[%A-Za-z_$][\w$]*")
COMMENTS = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
"""Matches a comment in PTX or C. Group 1 matches a string instead, in which no comment starts."""
_DECLARATION = re.compile(
    r"^(?:\.(?:visible|weak|common) )?\.(global|const) (?:\.attribute\(\S+\) )?(?:\.align \d+ )?"
    r"\.([a-z])(\d+) ([\w$]+)(?:\[(\d+)\])?(?: = (.*))?;$",
    re.MULTILINE,
)
_HEADING = re.compile(
    r"^[.\w \t]*\.(?:entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)[^{;]*\{", re.MULTILINE
)


class Ptx:
    def __init__(self, text: str) -> None:
        self._text = text

    @cached_property
    def variables(self) -> dict[str, re.Match[str]]:
        """Each declaration by symbol. The groups are space, type, bits, symbol, count, value."""
        return {match[4]: match for match in _DECLARATION.finditer(self._text)}

    @cached_property
    def externals(self) -> set[str]:
        """The functions that the driver supplies, such as `vprintf`."""
        return set(re.findall(r"^\.extern \.func\s+(?:\([^)]*\)\s*)?([\w$]+)", self._text, re.M))

    def reachable(self, roots: Iterable[str]) -> Iterator[tuple[str, str, list[str]]]:
        """Yield the symbol, text and names of each function and variable that `roots` lead to."""
        seen = set(queue := list(dict.fromkeys(roots)))
        for symbol in queue:
            if symbol in self._bodies:
                text = re.sub("//.*", "", _DECLARATION.sub("", self._bodies[symbol]))
            elif symbol in self.variables:
                text = self.variables[symbol][0]
            else:
                continue
            names = list(dict.fromkeys(NAME.findall(text)))
            queue += (fresh := [name for name in names if name not in seen])
            seen.update(fresh)
            yield symbol, text, names

    def is_function(self, symbol: str) -> bool:
        return symbol in self._bodies

    @cached_property
    def _bodies(self) -> dict[str, str]:
        # A body runs to the next heading: inline assembly may hold braces, even unindented.
        _, *pieces = _HEADING.split(self._text)
        bodies = (piece.partition("\t.section")[0].rpartition("\n}")[0] for piece in pieces[1::2])
        return dict(zip(pieces[::2], bodies, strict=True))


def kernel_symbols(ptx: str) -> list[str]:
    return re.findall(r"^(?:\.\w+ )?\.entry ([\w$]+)\(", ptx, re.MULTILINE)


def without_other_kernels(ptx: str, symbols: Collection[str]) -> str:
    """Remove from NVVM's PTX the kernels not in `symbols`, so the assembler need not parse them."""
    kept, dropped, position = [], set(), 0
    headings = list(_HEADING.finditer(ptx))
    for heading, following in zip(headings, [*headings[1:], None], strict=True):
        if heading[1] not in symbols and ".entry" in heading[0]:
            end = ptx.rindex("\n}", heading.end(), following.start() if following else len(ptx)) + 2
            kept.append(ptx[position : heading.start()])
            dropped.add(heading[1])
            position = end
    if not dropped:
        return ptx
    rest = "".join(kept) + ptx[position:]
    # A kernel's address may be taken, and a debugging section names them all.
    return rest if dropped.isdisjoint(NAME.findall(re.sub("//.*", "", rest))) else ptx
