"""Checks a JIT's release against its row of the table."""

import sys

from kbundle.hooks.table import Jit
from kbundle.model.errors import Error
from kbundle.model.warning import warning
from kbundle.system.versions import installed_version, release


class UnsupportedError(Error):
    """The release of another package is not one that kbundle can work with."""


def require_supported(jit: Jit) -> str | None:
    """Raise UnsupportedError unless the JIT's package, which must be imported, is supported.

    Return a warning if the release is newer than the tested ones, and otherwise None.
    """
    own = getattr(sys.modules[jit.package], "__version__", None)
    version = own or installed_version(*jit.distributions)
    tested = f"{jit.title} {' to '.join(dict.fromkeys([jit.oldest, jit.newest]))}"
    is_newer = _release(jit, version) > _release(jit, jit.newest)
    if _release(jit, version) < _release(jit, jit.oldest) or (is_newer and not jit.tries_newer):
        cause = f"this is {jit.title} {version}, and kbundle supports {tested}."
        raise UnsupportedError(cause, f"Install {tested}.")
    note = f"This is {jit.title} {version}. kbundle is tested with {tested}, and tries it."
    return warning("untested-release", note) if is_newer else None


def is_tested(jit: Jit) -> bool:
    """Whether the installed release is a tested one. The package need not be fully imported."""
    version = _release(jit, installed_version(*jit.distributions))
    return _release(jit, jit.oldest) <= version <= _release(jit, jit.newest)


def _release(jit: Jit, version: str) -> tuple[int, ...]:
    return release(version, jit.oldest.count(".") + 1)
