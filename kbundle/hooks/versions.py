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
    tested = f"{jit.title} {jit.oldest} to {jit.newest}"
    is_newer = release(version) > release(jit.newest)
    if release(version) < release(jit.oldest) or (is_newer and not jit.tries_newer):
        cause = f"this is {jit.title} {version}, and kbundle supports {tested}."
        raise UnsupportedError(cause, "Install one of those.")
    note = f"This is {jit.title} {version}. kbundle is tested with {tested}, and tries it."
    return note if is_newer else None
