"""The identity of the code that shapes a compile, which every content key includes."""

import hashlib
from functools import cache
from pathlib import Path

PACKAGES = ("compiler", "model", "system")
"""All that a worker imports."""


@cache
def revision() -> str:
    top = Path(__file__).parents[1]
    paths = (path for package in PACKAGES for path in (top / package).rglob("*"))
    files = sorted(path for path in paths if path.is_file() and "__pycache__" not in path.parts)
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]
