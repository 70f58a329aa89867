"""The macros that nvcc's device pass has on x86-64 Linux, less those that NVRTC has alike.

`macros.txt` is what `python -m tests.compiler.cuda.macro_table` derives from `nvcc -E`. A line in
brackets lists dialects, and then the headers that bring the macros below it: none, if nvcc has them
unasked. The first lists all of both. Any other line is names, and the value that each expands to.
Those under `<libraries>` come only with CUB and its kin, so they are doubted and never defined.
"""

from functools import cache
from pathlib import Path
from typing import NamedTuple

UNKNOWN = "?"
"""The value of a macro that takes arguments, or that needs the host's declarations."""


class Macro(NamedTuple):
    value: str
    headers: tuple[str, ...] = ()


@cache
def _lines() -> list[str]:
    return Path(__file__).with_name("macros.txt").read_text().splitlines()


def _heading(line: str) -> tuple[list[str], tuple[str, ...]]:
    dialects, _, headers = line[1:].partition("]")
    return dialects.split(), tuple(headers.split())


def dialects() -> list[str]:
    return _heading(_lines()[0])[0]


def headers() -> tuple[str, ...]:
    """Those of which the table knows every macro."""
    return _heading(_lines()[0])[1]


@cache
def macros(dialect: str) -> dict[str, Macro]:
    found: dict[str, Macro] = {}
    for line in _lines():
        if line.startswith("["):
            some, brought_by = _heading(line)
        elif dialect in some:
            names, _, value = line.partition(" =")
            found |= dict.fromkeys(names.split(), Macro(value.strip(), brought_by))
    return found
