"""The identity of the code that shapes a compile, which every content key includes."""

import hashlib
from functools import cache
from pathlib import Path

PACKAGES = ("binaries", "compiler", "hooks", "model", "system")
"""What shapes every language's outcomes."""


@cache
def revision(*more: Path) -> str:
    """Of those packages, and of `more` files and folders."""
    roots = [*(Path(__file__).parents[1] / package for package in PACKAGES), *more]
    paths = (path for root in roots for path in (root, *root.rglob("*")))
    files = sorted(path for path in paths if path.is_file() and "__pycache__" not in path.parts)
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]
