"""Lists the macros of nvcc's device pass on x86-64 Linux, except those that NVRTC defines alike.

`python -m tests.compiler.cuda.macro_table` derives `macros.txt` from `nvcc -E`. A heading has C++
dialects in brackets, followed by the headers that define the macros below it. It lists no header if
nvcc always defines those macros. The first heading lists every dialect and every header. Any other
line has names, and the value that each of them expands to.

The macros under `<libraries>` come only with CUB and similar libraries. They are never defined, and
a test of one is reported as a risk.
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
    """Return the headers whose macros are all in the table."""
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
