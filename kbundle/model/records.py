"""Dataclasses as JSON and back, by their annotations. Reading checks the type of every value."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import MISSING, Field, fields
from functools import cache
from pathlib import PurePath
from types import NoneType, UnionType
from typing import Any, ClassVar, Literal, Self, cast, get_args, get_origin

from kbundle.model.encoding import compact, typed
from kbundle.model.targets import Target

_PLAIN = (bool, int, float, str, NoneType)


def stored(name: str | None = None, *, sparse: bool = False) -> dict[str, Any]:
    """Return the metadata that gives a field another `name` in JSON, or makes it `sparse`.

    A sparse field is left out when it has its default. A field named "" is never stored.
    """
    return {"name": name, "sparse": sparse}


class Record:
    is_sparse: ClassVar[bool] = False
    """Whether every field is left out of the JSON when it has its default."""

    def to_json(self) -> Any:
        return _object(self)

    @classmethod
    def from_json(cls, data: Any) -> Self:
        """Read a record. A field that has a default may be absent, and unknown keys are ignored."""
        required, readers = _readers(cast(Hashable, cls))
        if lacking := required - typed(data, dict).keys():
            raise KeyError(min(lacking))
        known = ((readers[key], value) for key, value in data.items() if key in readers)
        return cls(**{name: read(value) for (name, read), value in known})


def decoded(annotation: Any, data: Any) -> Any:
    return _reader(annotation)(data)


def encoded(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if type(value) in (list, tuple):
        return list(map(encoded, value))
    if hasattr(value, "to_json"):
        return value.to_json()
    if isinstance(value, Mapping):
        return {key: encoded(item) for key, item in value.items()}
    if isinstance(value, frozenset):
        return sorted(map(encoded, value), key=compact)
    return str(value) if isinstance(value, Target | PurePath) else _object(value)


def _object(record: Any) -> dict[str, Any]:
    own, layout = vars(record), _layout(cast(Any, type(record)))
    return {key: encoded(own[name]) for key, name, omit in layout if own[name] != omit}


@cache
def _layout(kind: Any) -> list[tuple[str, str, Any]]:
    """Return each field's JSON key, its attribute name, and the value at which it is left out."""
    every = getattr(kind, "is_sparse", False)
    return [
        (_key(item), item.name, _default(item) if every or item.metadata.get("sparse") else MISSING)
        for item in _fields(kind)
    ]


def _fields(kind: Any) -> list[Field[Any]]:
    return [item for item in fields(kind) if item.metadata.get("name") != ""]


def _default(item: Field[Any]) -> Any:
    return item.default if item.default_factory is MISSING else item.default_factory()


def _key(item: Field[Any]) -> str:
    return item.metadata.get("name") or item.name


@cache
def _readers(kind: Any) -> tuple[set[str], dict[str, tuple[str, Callable[[Any], Any]]]]:
    """Return the required JSON keys, and for every key, its field's name and reader."""
    required = {_key(f) for f in fields(kind) if f.default is f.default_factory is MISSING}
    return required, {_key(f): (f.name, _reader(cast(Any, f.type))) for f in _fields(kind)}


@cache
def _reader(annotation: Any) -> Callable[[Any], Any]:
    origin, parts = get_origin(annotation), get_args(annotation)
    kinds = parts if origin is UnionType else (str,) if origin is Literal else (annotation,)
    if all(kind in _PLAIN for kind in kinds):
        kinds = (*kinds, int) if float in kinds else kinds
        return lambda value: value if type(value) in kinds else typed(value, *kinds)
    if origin is None:
        special: dict[Any, Callable[[Any], Any]] = {Any: lambda value: value, Target: Target.parse}
        return special.get(annotation) or (lambda value: annotation.from_json(value))
    read = _reader(parts[origin is Mapping])
    if origin is UnionType:
        return lambda value: None if value is None else read(value)
    if origin is Mapping:
        return lambda value: {key: read(item) for key, item in typed(value, dict).items()}
    if origin is tuple and parts[-1] is not ...:
        return lambda value: tuple(read(item) for item, _ in zip(value, parts, strict=True))
    return lambda value: (origin if origin is frozenset else tuple)(map(read, typed(value, list)))
