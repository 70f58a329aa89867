"""Remembers what a description read. Checking it again costs one `is` test for each read."""

from collections.abc import Mapping
from operator import is_
from typing import Any

ABSENT: Any = object()


class Reads:
    def __init__(self) -> None:
        self._items: dict[tuple[int, str], tuple[Mapping[str, Any], str, Any]] = {}
        self._attributes: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._containers: dict[int, tuple[Any, list[Any]]] = {}

    def item(self, scope: Mapping[str, Any], name: str) -> Any:
        value = scope.get(name, ABSENT)
        self._items[id(scope), name] = scope, name, value
        return value

    def attribute(self, owner: object, name: str) -> Any:
        value = getattr(owner, name, ABSENT)
        self._attributes[id(owner), name] = owner, name, value
        return value

    def contents(self, container: Any) -> Any:
        """Watch the members of a list, set or mapping, and pass it through."""
        self._containers[id(container)] = container, _members(container)
        return container

    def unchanged(self) -> bool:
        for scope, name, value in self._items.values():
            if scope.get(name, ABSENT) is not value:
                return False
        for owner, name, value in self._attributes.values():
            if getattr(owner, name, ABSENT) is not value:
                return False
        for container, before in self._containers.values():
            now = _members(container)
            if len(now) != len(before) or not all(map(is_, now, before)):
                return False
        return True


def _members(container: Any) -> list[Any]:
    if isinstance(container, list | set):
        return [*container]
    return [*container, *container.values()]
