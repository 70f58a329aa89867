"""Candidates, their stable hashes, and the numbering of a kernel's parameter space."""

import hashlib
import math
import struct
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from kbundle.model.records import Record, decoded, encoded

Value = bool | int | float | str
Bucket = tuple[Value, ...]
Params = Mapping[str, Value]
_FEW = 4
NONE = "<None>"
"""The value of a parameter that stands for Python's None."""


def encode(value: Value) -> str:
    """Spell a value with its type. In Python `1 == True == 1.0`, but not in a C++ template."""
    if isinstance(value, bool):
        return "b:true" if value else "b:false"
    if isinstance(value, int):
        return f"i:{value:d}"
    if isinstance(value, float):
        return "f:" + struct.pack(">d", value).hex()
    return "s:" + value


def spell(value: Value) -> str:
    """Spell a value as C++ and TOML do, but without quotes."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def describe(params: Mapping[str, Value]) -> str:
    return ", ".join(f"{name}={spell(value)}" for name, value in params.items())


def describe_bucket(kernel: str, params: Mapping[str, Value], bucket: Mapping[str, Value]) -> str:
    return f"{kernel}({describe({**params, **bucket})})" if params or bucket else kernel


def bucket_order(bucket: Bucket) -> list[tuple[bool, Value]]:
    """A sort key for buckets, whose values may mix numbers and text."""
    return [(isinstance(value, str), value) for value in bucket]


@dataclass(frozen=True, eq=False)
class Candidate:
    """A kernel with one value for each of its parameters."""

    kernel: str
    params: Mapping[str, Value]

    @cached_property
    def hash(self) -> str:
        """32 hex digits, the same on every machine, target, compiler and source revision."""
        fields = ["kbundle-candidate-1", self.kernel]
        for name in sorted(self.params):
            fields += [name, encode(self.params[name])]
        encoded = (field.encode(errors="surrogatepass") for field in fields)
        return hashlib.sha256(b"".join(b"%d:%b," % (len(f), f) for f in encoded)).hexdigest()[:32]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Candidate) and self.hash == other.hash

    def __hash__(self) -> int:
        return hash(self.hash)

    def __str__(self) -> str:
        return f"{self.kernel}({describe(self.params)})" if self.params else self.kernel


class _Named(Protocol):
    @property
    def kernel(self) -> str: ...

    @property
    def params(self) -> Mapping[str, Value]: ...


def what_varies(candidates: Iterable[_Named]) -> dict[str, list[str]]:
    """For each kernel, the parameters that are not the same in all of its candidates."""
    groups: dict[str, list[Mapping[str, Value]]] = {}
    for candidate in candidates:
        groups.setdefault(candidate.kernel, []).append(candidate.params)
    return {
        kernel: [
            name
            for name in dict.fromkeys(name for params in group for name in params)
            if len({encode(params[name]) if name in params else None for params in group}) > 1
        ]
        for kernel, group in groups.items()
    }


def differing(one: Mapping[str, Value], other: Mapping[str, Value]) -> list[str]:
    a, b = ({name: encode(value) for name, value in item.items()} for item in (one, other))
    return [name for name in {**a, **b} if a.get(name) != b.get(name)]


def describe_only(params: Mapping[str, Value], names: Iterable[str]) -> str:
    return describe({name: params.get(name, "default") for name in names})


def abridged(params: Mapping[str, Value], varying: Collection[str]) -> str:
    """Describe parameters. If there are many and some of them vary, show only those."""
    kept = {name: value for name, value in params.items() if name in varying}
    if len(params) <= _FEW or not kept or kept == params:
        return describe(params)
    return f"{describe(kept)}, ..."


def brief(kernel: str, params: Mapping[str, Value], varying: Mapping[str, Collection[str]]) -> str:
    return f"{kernel}({abridged(params, varying.get(kernel, ()))})" if params else kernel


@dataclass(frozen=True)
class Axis(Record):
    """Parameters that vary together. A recipe's list is an axis with one name."""

    names: tuple[str, ...]
    rows: tuple[tuple[Value, ...], ...]

    @classmethod
    def of(cls, name: str, values: Iterable[Value]) -> "Axis":
        return cls((name,), tuple((value,) for value in values))

    @cached_property
    def positions(self) -> dict[tuple[str, ...], int]:
        return {tuple(map(encode, row)): index for index, row in enumerate(self.rows)}


@dataclass(frozen=True)
class Space:
    """The product of some axes, numbered in declared order: the last axis varies fastest."""

    axes: tuple[Axis, ...] = ()

    @cached_property
    def size(self) -> int:
        return math.prod(len(axis.rows) for axis in self.axes)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(name for axis in self.axes for name in axis.names)

    @cached_property
    def choices(self) -> dict[str, tuple[Value, ...]]:
        """The distinct values of each parameter."""
        return {
            name: tuple({encode(row[column]): row[column] for row in axis.rows}.values())
            for axis in self.axes
            for column, name in enumerate(axis.names)
        }

    def values(self, ordinal: int) -> dict[str, Value]:
        row: tuple[Value, ...] = ()
        for axis in reversed(self.axes):
            ordinal, index = divmod(ordinal, len(axis.rows))
            row = axis.rows[index] + row
        return dict(zip(self.names, row, strict=True))

    def ordinal(self, values: Mapping[str, Value]) -> int | None:
        """The number of the point that agrees with `values`, if the space has one."""
        ordinal = 0
        for axis in self.axes:
            index = axis.positions.get(tuple(encode(values[n]) for n in axis.names if n in values))
            if index is None:
                return None
            ordinal = ordinal * len(axis.rows) + index
        return ordinal

    def to_json(self) -> Any:
        return encoded(self.axes)

    @classmethod
    def from_json(cls, data: Any) -> "Space":
        axes = decoded(tuple[Axis, ...], data)
        if any({len(row) for row in axis.rows} != {len(axis.names)} for axis in axes):
            raise ValueError("a parameter has no values")
        return cls(axes)
