"""`cache`: the size of the compile cache, and ways to shrink it."""

from dataclasses import dataclass
from pathlib import Path

from kbundle.compiler.cache import Cache


@dataclass(frozen=True)
class CacheReport:
    folder: Path
    entries: int
    bytes: int
    max_size: int
    removed: int
    freed: int


def cache(shrink_to: int | None = None, *, collect: bool = False) -> CacheReport:
    """Report the cache's size.

    With `collect`, first drop the least recently used entries beyond `shrink_to` or the limit.
    """
    store = Cache.default()
    removed = store.collect(store.limit if shrink_to is None else shrink_to) if collect else []
    left = store.entries()
    sizes = sum(entry.size for entry in left), sum(entry.size for entry in removed)
    return CacheReport(store.folder, len(left), sizes[0], store.limit, len(removed), sizes[1])
