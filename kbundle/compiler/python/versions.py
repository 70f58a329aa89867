"""The versions of compilers that are Python packages, found without importing them."""

import re
from functools import cache

from kbundle.compiler.backend import ABSENT
from kbundle.model.errors import CompileError
from kbundle.model.recipe import Program


@cache
def installed_version(distribution: str) -> str:
    import importlib.metadata  # Slow, and reading a recipe needs no version.

    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return ABSENT


def require_version(program: Program, tool: str, found: str, oldest: tuple[int, int]) -> str:
    """`found`, if that version of `tool` will do."""
    if tuple(map(int, re.findall(r"\d+", found)[:2])) < oldest:
        state = "is not installed" if found == ABSENT else f"is {found} here"
        raise CompileError(
            f"{program.source}: this needs {tool} {oldest[0]}.{oldest[1]} or later, which {state}. "
            f"Install kbundle with its `{program.language}` extra."
        )
    return found
