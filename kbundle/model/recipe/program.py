"""A kernel's source, entry and compiler settings. Its fields, in order, are part of digests."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from kbundle.model.candidates import Value, spell

PLACEHOLDER = re.compile(r"\{\s*([A-Za-z_]\w*)\s*\}")


@dataclass(frozen=True)
class Program:
    """Where a kernel's code is, and how to compile it. Paths are relative to the recipe."""

    source: str
    entry: str
    language: str
    compiler: str = "auto"
    include: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    defines: tuple[tuple[str, str], ...] = ()
    signature: tuple[tuple[str, str], ...] = ()
    strided: tuple[str, ...] = ()
    """The arrays whose layout the code may not assume, where it is passed their strides."""
    function: str = ""
    """The bound entry, in a language whose modules hold one each. It tells their units apart."""

    @property
    def is_pattern(self) -> bool:
        return is_pattern(self.entry)

    def bind(self, params: Mapping[str, Value]) -> tuple["Program", dict[str, Value]]:
        """Fill in `entry` and `signature`. Returns that program and the parameters left over."""
        used = set(PLACEHOLDER.findall(" ".join([self.entry, *dict(self.signature).values()])))
        signature = tuple((arg, filled(kind, params)) for arg, kind in self.signature)
        rest = {name: value for name, value in params.items() if name not in used}
        return replace(self, entry=filled(self.entry, params), signature=signature), rest


def is_pattern(entry: str) -> bool:
    return bool(set(entry) & set("*?[")) and not set(entry) & set("<(")


def filled(template: str, params: Mapping[str, Value]) -> str:
    return PLACEHOLDER.sub(lambda match: spell(params[match[1]]), template)


def macro_text(value: Value) -> str:
    """Spell a value as a macro's body. Booleans become 1 and 0, so that `#if` can read them."""
    return str(int(value) if isinstance(value, bool) else value)
