"""Patches other packages. Every patch goes through here, so that it is checked and listed."""

import inspect
import pkgutil
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from kbundle.hooks.versions import UnsupportedError

_INHERITED = object()
_FIX = "Install an earlier release of that package, or a newer kbundle."


class Patch(NamedTuple):
    owner: Any
    attribute: str
    before: Any
    by: str
    """The kbundle module that made the patch."""

    @property
    def name(self) -> str:
        return _dotted(self.owner, self.attribute)


patches: list[Patch] = []
refusals: list[str] = []
"""The message of each error that made `all_or_none` undo its patches."""


def patch(owner: Any, may_lack: Collection[str] = (), /, **replacements: Any) -> None:
    """Replace attributes of a module, class or object.

    Raises UnsupportedError if an attribute does not exist, since assigning it would succeed and
    have no effect. `may_lack` has patterns for the attributes that only some builds or releases
    have.
    """
    for name, new in replacements.items():
        if not (hasattr(owner, name) or any(fnmatchcase(name, spare) for spare in may_lack)):
            raise _gone(_dotted(owner, name))
        by = sys._getframe(1).f_globals["__name__"]
        patches.append(Patch(owner, name, vars(owner).get(name, _INHERITED), by))
        setattr(owner, name, new)


def require(*names: str) -> None:
    """Raise UnsupportedError for the first of these dotted names that does not exist."""
    for name in names:
        try:
            pkgutil.resolve_name(name)
        except (AttributeError, ImportError):
            raise _gone(name.replace(":", ".")) from None


@contextmanager
def all_or_none() -> Iterator[None]:
    """Undo the block's patches if a release turns out to be unsupported, and raise that error."""
    made = len(patches)
    try:
        yield
    except (UnsupportedError, AttributeError, ImportError) as error:
        while len(patches) > made:
            owner, attribute, before, _ = patches.pop()
            if before is _INHERITED:
                delattr(owner, attribute)
            else:
                setattr(owner, attribute, before)
        # An adapter also reads and imports names, before it patches any.
        refusal = UnsupportedError(f"kbundle needs a name that has gone ({error}).", _FIX)
        refusals.append(str(refusal := error if isinstance(error, UnsupportedError) else refusal))
        raise refusal from None


def _dotted(owner: Any, attribute: str) -> str:
    if inspect.ismodule(owner):
        return f"{owner.__name__}.{attribute}"
    kind = owner if isinstance(owner, type) else type(owner)
    return f"{kind.__module__}.{kind.__qualname__}.{attribute}"


def _gone(name: str) -> UnsupportedError:
    package = name.partition(".")[0]
    return UnsupportedError(f"kbundle needs {name}, which this release of {package} lacks.", _FIX)
