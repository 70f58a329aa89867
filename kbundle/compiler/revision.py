"""Digests the kbundle code that affects a compile. Every key in the compile cache includes this."""

import hashlib
from functools import cache
from pathlib import Path

PACKAGES = ("binaries", "compiler", "hooks", "model", "system")
"""The packages that affect the outcomes of every language."""


@cache
def revision(*more: Path) -> str:
    """Return a digest of the files in `PACKAGES`, and of `more` files and folders."""
    roots = [*(Path(__file__).parents[1] / package for package in PACKAGES), *more]
    paths = (path for root in roots for path in (root, *root.rglob("*")))
    files = sorted(path for path in paths if path.is_file() and "__pycache__" not in path.parts)
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]
