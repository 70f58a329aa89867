"""Finds the versions of other packages without importing them. Only this module parses versions."""

import re
from functools import cache

from kbundle.model.errors import CompileError

ABSENT = "absent"


@cache
def installed_version(*distributions: str) -> str:
    """Return the version of the first of these distributions that is installed, or ABSENT.

    If only a fork provides the package that the first one names, the fork's name follows its
    version, so that it counts as a different release.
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
    """Return the first `numbers` numbers of a version. ABSENT sorts before every release."""
    return tuple(map(int, re.findall(r"\d+", version)[:numbers]))


def require_version(subject: str, tool: str, found: str, oldest: str, extra: str) -> str:
    """Return `found`, or raise CompileError if that version of `tool` is older than `oldest`.

    `extra` names the extra of kbundle that installs the tool.
    """
    if release(found) < release(oldest):
        state = "is not installed" if found == ABSENT else f"is {found} here"
        raise CompileError(
            f"{subject}: this needs {tool} {oldest} or later, which {state}.",
            f"Install kbundle with its `{extra}` extra.",
        )
    return found
