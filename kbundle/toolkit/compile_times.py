"""Remembers how long each build took, so that a later `ship` can report it from a warm cache."""

from kbundle.compiler.cache import Cache
from kbundle.model.encoding import digest

_NAME = digest("seconds")


def remember(key: str, seconds: float) -> None:
    Cache.default().put(digest(key), _NAME, repr(seconds).encode())


def recall(key: str) -> float | None:
    """How many seconds the build with this key took, if this machine has made it."""
    stored = Cache.default().get(digest(key), _NAME)
    return float(stored) if stored else None
