"""Opens a bundle from a path, bytes or a package resource, and checks its pinned SHA-256."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any

from kbundle.bundle.reader import Bundle
from kbundle.model.errors import BundleDamagedError, BundleError, UsageError

_DIGEST = re.compile(r"[0-9a-fA-F]{64}")


def check_pin(sha256: object) -> None:
    if sha256 is not None and not (isinstance(sha256, str) and _DIGEST.fullmatch(sha256)):
        raise UsageError(
            f"sha256={sha256!r:.80} is not 64 hex digits.",
            "Pass the digest that `kbundle verify` or `sha256sum` prints for the bundle.",
        )


def file_name(source: Any) -> str:
    is_path = isinstance(source, str | os.PathLike)
    return Path(source).name if is_path else getattr(source, "name", "")


def open_bundle(source: Any, sha256: str | None) -> Bundle:
    data = _contents(source, whole=sha256 is not None)
    is_path = isinstance(source, str | os.PathLike)
    bundle = Bundle(data, os.fspath(source) if is_path else file_name(source) or "the bundle")
    if sha256 is None:
        return bundle
    if (found := hashlib.sha256(data).hexdigest()) != sha256.lower():
        raise BundleDamagedError(
            f"{bundle.label} is not the bundle that was pinned: its SHA-256 is {found}, not "
            f"{sha256}.",
            "Restore the file, or update the pin.",
        )
    return bundle


def _contents(source: Any, *, whole: bool) -> Any:
    """Return the bundle's bytes. Unless `whole` is set, a path stays a path, to be read lazily."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, str | os.PathLike):
        if not whole:
            return source
        source = Path(source)
    if not hasattr(source, "read_bytes"):
        raise UsageError(
            f"Cannot load a bundle from {source!r:.60}.",
            "Pass a path, bytes or an importlib.resources object.",
        )
    try:
        return source.read_bytes()
    except (OSError, KeyError) as error:
        raise BundleError(f"{source}: cannot open: {error}.", "Check the path.") from None
    except Exception as error:
        # Each kind of archive has errors of its own for a member that does not unpack.
        raise BundleDamagedError(f"{source} is damaged: {error}.", "Install it again.") from None
