"""The identity of the compiler package, which every content key includes."""

import hashlib
from functools import cache
from pathlib import Path


@cache
def revision() -> str:
    """A digest of this package, whose generated code and stand-in headers shape the output."""
    here = Path(__file__).parent
    files = sorted(path for path in here.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]
