"""The one way in which kbundle changes another package. Each change is checked, and listed."""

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
    """The module of kbundle's that made it."""

    @property
    def name(self) -> str:
        return _dotted(self.owner, self.attribute)


patches: list[Patch] = []
refusals: list[str] = []
"""Why some were undone."""


def patch(owner: Any, may_lack: Collection[str] = (), /, **replacements: Any) -> None:
    """Replace attributes of a module, class or object.

    Raises if one has gone, since an assignment would succeed and change nothing. `may_lack` has
    patterns for those that only some builds or releases have.
    """
    for name, new in replacements.items():
        if not (hasattr(owner, name) or any(fnmatchcase(name, spare) for spare in may_lack)):
            raise _gone(_dotted(owner, name))
        by = sys._getframe(1).f_globals["__name__"]
        patches.append(Patch(owner, name, vars(owner).get(name, _INHERITED), by))
        setattr(owner, name, new)


def require(*names: str) -> None:
    """Raises for the first of these dotted names that has gone."""
    for name in names:
        try:
            pkgutil.resolve_name(name)
        except (AttributeError, ImportError):
            raise _gone(name.replace(":", ".")) from None


@contextmanager
def all_or_none() -> Iterator[None]:
    """If a release will not do, undo the block's patches: half of them would serve nobody."""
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
