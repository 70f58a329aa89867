"""The one way in which kbundle changes another package."""

from typing import Any

from kbundle.model.errors import Error

patched: list[str] = []
"""The full name of all that has been replaced in this process."""


def patch(owner: Any, name: str, new: Any) -> Any:
    """Replace an attribute of a module, class or object, and give the old one.

    Raises if it has gone, since an assignment would succeed and change nothing.
    """
    label = getattr(owner, "__name__", type(owner).__name__)
    full_name = (
        f"{owner.__module__}.{label}.{name}" if isinstance(owner, type) else f"{label}.{name}"
    )
    if not hasattr(owner, name):
        raise Error(
            f"kbundle needs {full_name}, which this release of {full_name.partition('.')[0]} "
            "lacks. Install one that kbundle supports, or a newer kbundle."
        )
    old = getattr(owner, name)
    setattr(owner, name, new)
    patched.append(full_name)
    return old
