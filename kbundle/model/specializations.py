"""What a JIT would compile for a call of a captured kernel, as data."""

import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from kbundle.model.candidates import Candidate, Params, Value
from kbundle.model.definitions import Definitions
from kbundle.model.encoding import compact, digest, typed
from kbundle.model.records import decoded
from kbundle.model.tags import tag_from_json, tag_to_json
from kbundle.model.targets import Target

Encoded = Any
"""A Python value in JSON: None, a boolean, number or string as itself, and anything else as an
object whose "text" spells it for people and for stable hashes."""

_SPARSE = ("assembler", "files", "asked")
_PASSED = re.compile(r"(.+?)(?::(\d+)|(=1))?", re.DOTALL)


@dataclass(frozen=True)
class Passed:
    """An argument whose value is given at each launch."""

    type: str
    """As its JIT writes it, such as `i32` or `*fp16`. Only a pointer's starts with `*`."""
    multiple_of: int = 1
    is_one: bool = False
    """Whether the JIT made a constant of an integer that happened to be 1."""

    def __str__(self) -> str:
        if self.is_one:
            return f"{self.type}=1"
        return f"{self.type}:{self.multiple_of}" if self.multiple_of > 1 else self.type


@dataclass(frozen=True)
class Constant:
    """An argument whose value is compiled in."""

    value: Encoded

    def __str__(self) -> str:
        return self.value["text"] if isinstance(self.value, dict) else repr(self.value)


@dataclass(frozen=True)
class Group:
    """A tuple of arguments."""

    items: tuple["Argument", ...]
    name: str = ""
    fields: tuple[str, ...] = ()
    """With `name`, those of a named tuple."""

    def __str__(self) -> str:
        labels = [f"{name}=" for name in self.fields] or [""] * len(self.items)
        items = (f"{label}{item}" for label, item in zip(labels, self.items, strict=True))
        return f"{self.name}({', '.join(items)})"


Argument = Passed | Constant | Group
Path = tuple[int, ...]
"""An argument's position, and then its position in each tuple around it."""


@dataclass(frozen=True, eq=False)
class Specialization:
    """All that it takes to compile a candidate."""

    jit: str
    target: Target
    definitions: Definitions
    kernel: str
    arguments: Mapping[str, Argument]
    """All of the function's, in order."""
    options: Mapping[str, Encoded] = field(default_factory=dict)
    """The compile options that are not at their defaults."""
    environment: Mapping[str, Value] = field(default_factory=dict)
    """The variables that are set, of those by which the JIT changes its code."""
    symbol: str | None = None
    """What the function's own `repr` calls this candidate, if it has one."""
    assembler: str | None = ""
    """The digest of one that takes the place of the JIT's own. None where there is none at all."""
    files: Mapping[str, str] = field(default_factory=dict)
    """Where this machine has each file whose digest is given. No key covers it."""
    asked: Mapping[str, int] = field(default_factory=dict)
    """The attributes of the device that were read as it compiled. A call does not know them."""
    is_traced: bool = False
    """Whether the definitions alone decide the code, so that the arguments only describe it. Only
    a live call says so."""

    @cached_property
    def candidate(self) -> Candidate:
        params = {name: as_param(argument) for name, argument in self.arguments.items()}
        for name, value in self.options.items():
            params[f"options.{name}" if name in params else name] = as_param(Constant(value))
        params |= {f"env.{name}": value for name, value in self.environment.items()}
        return Candidate(self.kernel, params)

    @cached_property
    def key(self) -> str:
        """A digest of what the call gives. The definitions and the target have no part in it."""
        return digest({k: v for k, v in self.to_json().items() if k not in ("target", "files")})

    @cached_property
    def code_key(self) -> str:
        return f"{self.definitions.digest}/{self.key}@{self.target}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Specialization) and self.code_key == other.code_key

    def __hash__(self) -> int:
        return hash(self.code_key)

    def leaves(self) -> Iterator[tuple[Path, Passed | Constant]]:
        return nested(self.arguments.values())

    def serves(self, call: "Specialization") -> bool:
        """Whether code for this assumes nothing that is false of `call`."""
        if self.shape != call.shape or call.assembler not in (None, self.assembler):
            return False
        for (_, assumed), (_, actual) in zip(self.leaves(), call.leaves(), strict=True):
            if not (isinstance(assumed, Passed) and isinstance(actual, Passed)):
                continue
            if actual.multiple_of % assumed.multiple_of or (assumed.is_one and not actual.is_one):
                return False
        return True

    @property
    def assumed(self) -> list[Passed]:
        return [leaf for _, leaf in self.leaves() if isinstance(leaf, Passed)]

    @property
    def assumptions(self) -> int:
        """How many arguments the code assumes something of."""
        return sum(leaf.is_one or leaf.multiple_of > 1 for leaf in self.assumed)

    def generic(self, *, integers: bool = True, pointers: bool = False) -> "Specialization":
        """The variant that assumes nothing of its integers, its pointers, or both."""
        passed = ((path, leaf) for path, leaf in self.leaves() if isinstance(leaf, Passed))
        return self.relaxed(
            {path for path, leaf in passed if (pointers if leaf.type[0] == "*" else integers)}
        )

    def relaxed(self, paths: Container[Path]) -> "Specialization":
        """The variant that assumes nothing of the arguments at these paths."""
        return self._mapped(lambda path, leaf: Passed(leaf.type) if path in paths else leaf)

    def to_json(self) -> dict[str, Any]:
        return {
            "kernel": self.kernel,
            "arguments": [[name, _to_json(item)] for name, item in self.arguments.items()],
            "options": self.options,
            "environment": self.environment,
            "symbol": self.symbol,
            **tag_to_json(self.jit, self.target),
            **{name: found for name in _SPARSE if (found := getattr(self, name))},
        }

    @classmethod
    def from_json(cls, data: Any, definitions: Definitions, sm: int) -> "Specialization":
        return cls(
            *tag_from_json(data, sm),
            definitions,
            typed(data["kernel"], str),
            {typed(name, str): _from_json(item) for name, item in data["arguments"]},
            {name: _checked(value) for name, value in data["options"].items()},
            decoded(Params, data["environment"]),
            typed(data["symbol"], str, type(None)),
            typed(data.get("assembler", ""), str),
            decoded(Mapping[str, str], data.get("files", {})),
            decoded(Mapping[str, int], data.get("asked", {})),
        )

    @cached_property
    def shape(self) -> bytes:
        """Equal for all that could serve one call."""
        bare = self._mapped(lambda _, leaf: Passed(leaf.type))
        return compact(bare.to_json() | dict.fromkeys(("symbol", "target", *_SPARSE)))

    def _mapped(self, change: Callable[[Path, Passed], Passed]) -> "Specialization":
        def visit(path: Path, argument: Argument) -> Argument:
            if isinstance(argument, Group):
                items = (visit((*path, n), item) for n, item in enumerate(argument.items))
                return replace(argument, items=tuple(items))
            return change(path, argument) if isinstance(argument, Passed) else argument

        placed = enumerate(self.arguments.items())
        return replace(self, arguments={name: visit((n,), a) for n, (name, a) in placed})


def as_param(argument: Argument) -> Value:
    """A constant number is itself. Anything else is its spelling, with a string in quotes."""
    if isinstance(argument, Constant) and isinstance(argument.value, int | float):
        return argument.value
    return str(argument)


def nested(items: Iterable[Any], prefix: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each item that is neither a group nor a tuple, at any depth, after its path."""
    for index, item in enumerate(items):
        if isinstance(item, Group | tuple):
            yield from nested(item.items if isinstance(item, Group) else item, (*prefix, index))
        else:
            yield (*prefix, index), item


def _to_json(argument: Argument) -> Any:
    match argument:
        case Passed():
            return str(argument)
        case Constant():
            return {"is": argument.value}
        case Group():
            items = [_to_json(item) for item in argument.items]
            return {"items": items, "name": argument.name, "fields": argument.fields}


def _from_json(data: Any) -> Argument:
    if isinstance(data, str):
        if not (match := _PASSED.fullmatch(data)):
            raise ValueError("an argument has no type")
        return Passed(match[1], max(int(match[2] or 1), 1), bool(match[3]))
    if "is" in data:
        return Constant(_checked(data["is"]))
    items, fields = tuple(map(_from_json, data["items"])), [typed(f, str) for f in data["fields"]]
    if len(fields) not in (0, len(items)):
        raise ValueError("a named tuple does not have a name for each item")
    return Group(items, typed(data["name"], str), tuple(fields))


def _checked(value: Any) -> Encoded:
    if isinstance(typed(value, dict, bool, int, float, str, type(None)), dict):
        typed(value["text"], str)
    return value
