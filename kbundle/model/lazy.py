"""A mapping whose keys are known, and whose values are each made when first asked for."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TypeVar

_V = TypeVar("_V")


class Lazy(Mapping[str, _V]):
    def __init__(self, keys: Collection[str], make: Callable[[str], _V]) -> None:
        self._keys, self._make, self._made = keys, make, dict[str, _V]()

    def __getitem__(self, key: str) -> _V:
        if key not in self._made:
            if key not in self._keys:
                raise KeyError(key)
            self._made.setdefault(key, self._make(key))
        return self._made[key]

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)
