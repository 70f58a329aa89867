"""The one check of a JIT's release against its row of the table."""

import sys

from kbundle.hooks.table import Jit
from kbundle.model.errors import Error
from kbundle.system.versions import installed_version, release


class UnsupportedError(Error):
    """The release of another package is not one that kbundle can work with."""


def require_supported(jit: Jit) -> str | None:
    """For a package that has been imported. Gives a note if it is newer than the tested ones."""
    own = getattr(sys.modules[jit.package], "__version__", None)
    version = own or installed_version(*jit.distributions)
    tested = f"{jit.title} {' to '.join(dict.fromkeys([jit.oldest, jit.newest]))}"
    is_newer = _release(jit, version) > _release(jit, jit.newest)
    if _release(jit, version) < _release(jit, jit.oldest) or (is_newer and not jit.tries_newer):
        cause = f"this is {jit.title} {version}, and kbundle supports {tested}."
        raise UnsupportedError(cause, "Install one of those.")
    note = f"This is {jit.title} {version}. kbundle is tested with {tested}, and tries it."
    return note if is_newer else None


def is_tested(jit: Jit) -> bool:
    """Of the release that is installed, for a package that may still be half imported."""
    version = _release(jit, installed_version(*jit.distributions))
    return _release(jit, jit.oldest) <= version <= _release(jit, jit.newest)


def _release(jit: Jit, version: str) -> tuple[int, ...]:
    return release(version, jit.oldest.count(".") + 1)
