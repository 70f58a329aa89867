"""The versions of other packages, found without importing them. They are parsed here alone."""

import re
from functools import cache

from kbundle.model.errors import CompileError

ABSENT = "absent"


@cache
def installed_version(*distributions: str) -> str:
    """That of the first of these that is installed, or ABSENT.

    If a fork has brought the package that the first one names, that is a release of its own.
    """
    import importlib.metadata  # Slow, and reading a recipe needs no version.
    import importlib.util

    found = (item for name in distributions for item in importlib.metadata.distributions(name=name))
    if version := next((item.version for item in found), None):
        return version
    if (package := distributions[0]).isidentifier() and importlib.util.find_spec(package):
        for fork in importlib.metadata.packages_distributions().get(package, ()):
            return f"{importlib.metadata.version(fork)} ({fork})"
    return ABSENT


def release(version: str, numbers: int = 2) -> tuple[int, ...]:
    """Its first numbers. ABSENT comes before every release."""
    return tuple(map(int, re.findall(r"\d+", version)[:numbers]))


def require_version(subject: str, tool: str, found: str, oldest: str, extra: str) -> str:
    """`found`, if that version of `tool` will do. `extra` is kbundle's that installs it."""
    if release(found) < release(oldest):
        state = "is not installed" if found == ABSENT else f"is {found} here"
        raise CompileError(
            f"{subject}: this needs {tool} {oldest} or later, which {state}.",
            f"Install kbundle with its `{extra}` extra.",
        )
    return found
