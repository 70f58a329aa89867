"""The one way in which kbundle changes another package."""

import pkgutil
from typing import Any

from kbundle.model.errors import Error


class NameGoneError(Error):
    def __init__(self, name: str) -> None:
        self.name = name
        super().__init__(
            f"kbundle needs {name}, which this release of {name.partition('.')[0]} lacks. "
            "Install an earlier one, or a newer kbundle."
        )


def patch(owner: Any, name: str, new: Any) -> Any:
    """Replace an attribute of a module, class or object, and give the old one.

    Raises if it has gone, since an assignment would succeed and change nothing.
    """
    if not hasattr(owner, name):
        kind = owner if hasattr(owner, "__name__") else type(owner)
        module = f"{kind.__module__}." if isinstance(kind, type) else ""
        raise NameGoneError(f"{module}{kind.__name__}.{name}")
    old = getattr(owner, name)
    setattr(owner, name, new)
    return old


def require(*names: str) -> None:
    """Raises for the first of these dotted names that has gone."""
    for name in names:
        try:
            pkgutil.resolve_name(name)
        except (AttributeError, ImportError):
            raise NameGoneError(name) from None
