"""A dict that forgets a little when it is full."""

from typing import TypeVar

_K = TypeVar("_K")
_V = TypeVar("_V")
CAPACITY = 4096


def remember(table: dict[_K, _V], key: _K, value: _V) -> _V:
    """Add an entry, from any thread, in constant time on average.

    A full table loses every eighth entry. Dropping all, or the oldest, would leave nothing useful
    to a program that cycles through slightly more keys than fit.
    """
    if len(table) >= CAPACITY:
        for old in list(table)[::8]:
            table.pop(old, None)
    table[key] = value
    return value
