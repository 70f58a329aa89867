"""Finds a ready kernel by what an `entry` may call it: its symbol, its C++ name or a pattern."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

from kbundle.compiler.cuda.patterns import is_spellable
from kbundle.compiler.cuda.signatures import entry_name
from kbundle.compiler.ready.pieces import Piece
from kbundle.model.recipe.program import is_pattern


class Match(NamedTuple):
    piece: Piece
    symbol: str


class Names:
    """An index of the kernels in the files that one `source` names."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self.pieces = list(pieces)
        self._by_symbol: dict[str, list[Match]] = {}
        for piece in self.pieces:
            for symbol in piece.symbols or ():
                self._by_symbol.setdefault(symbol, []).append(Match(piece, symbol))

    def listed(self, pattern: str = "*") -> list[str]:
        """Return an entry for each kernel that matches: its name if unique, or else its symbol."""
        return sorted(
            name if self._singles_out(name) else symbol
            for symbol, name in self._plain.items()
            if fnmatchcase(name, pattern) or fnmatchcase(symbol, pattern)
        )

    def find(self, entry: str) -> list[Match]:
        if entry in self._by_symbol:
            return self._by_symbol[entry]
        if is_pattern(entry):
            return [match for name in self.listed(entry) for match in self.find(name)]
        return [m for s in self._by_name.get(_loosely(entry), ()) for m in self._by_symbol[s]]

    @cached_property
    def _plain(self) -> dict[str, str]:
        return {s: re.sub(r"\[abi:\w+\]", "", entry_name(s)) for s in self._by_symbol}

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        by_name: dict[str, list[str]] = {}
        for symbol, name in self._plain.items():
            by_name.setdefault(_loosely(name), []).append(symbol)
        return by_name

    def _singles_out(self, name: str) -> bool:
        alone = len(self._by_name[_loosely(name)]) == 1
        return alone and is_spellable(name) and not is_pattern(name)


def _loosely(name: str) -> str:
    """Normalize a template's name, so that `tile<float,4>` finds `tile<float, 4u>`."""
    return re.sub(r"\s|(?<=\d)(?:u|u?ll?)(?=\s*[,>])", "", name) if "<" in name else name
