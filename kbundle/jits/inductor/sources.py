"""Finds where a generated kernel's text ends, without the tokenizer that `inspect` would use.

Triton reads each function's text as it is decorated, which is a sixth of a served model's start.
"""

import inspect
import io
import linecache
import re
import sys
from types import SimpleNamespace
from typing import Any

from kbundle.hooks.patching import patch
from kbundle.jits.triton.naming import is_generated

_PLAIN_FUNCTION = re.compile(
    r"(?:[@ )].*\n)*def .*:\n(?:\n*+ .*\n)++(?=(?:(?:#.*)?\n)*+(?:[@\w]|\Z))"
)
"""Matches decorators, a signature on one line, and indented lines up to the next statement."""
_NEEDS_A_TOKENIZER = re.compile(r"\"\"\"|'''|\\\n|\n *(?:#.*)?\n\Z")
"""Finds a string or a line that may go on past such a match, or a last line that is not code."""


def install() -> None:
    quicker = SimpleNamespace(**vars(inspect) | {"getsourcelines": source_lines})
    patch(sys.modules["triton.runtime.jit"], inspect=quicker)


def source_lines(function: Any) -> tuple[list[str], int]:
    if is_generated(function) and not hasattr(function, "__wrapped__"):
        first = (code := function.__code__).co_firstlineno
        found = _PLAIN_FUNCTION.match("".join(linecache.getlines(code.co_filename)[first - 1 :]))
        text = found[0] if found else ""
        is_balanced = sum(map(text.count, "([{")) == sum(map(text.count, ")]}"))
        if text and is_balanced and not _NEEDS_A_TOKENIZER.search(text):
            return io.StringIO(text).readlines(), first
    return inspect.getsourcelines(function)
