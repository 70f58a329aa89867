"""Parses the text of Triton's IR, because Triton's bindings expose few of its attributes."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_STRING = re.compile(r'"(?:\\.|[^"\\])*"')
_HEAD = re.compile(r'(?:(%[^=]*) = )?"?([\w.]+)"?(.*)')
_NAME = re.compile(r"%[\w$.-]+(?:#\d+)?")
_SYMBOL = re.compile(rf"@({_STRING.pattern}|[\w$.-]+)")
_TYPE = re.compile(
    r"(?<![\w%#@.])(?:tensor<((?:\d+x)*))?((?:!tt\.ptr<)*)(i\d+|b?f\d+\w*|index|!tt\.\w+\b(?<!ptr))"
)


class NotComputable(Exception):
    """The launch cannot be interpreted, and so must be dropped. The message says why."""


@dataclass(frozen=True)
class Type:
    shape: tuple[int, ...]
    element: str
    """The element type, such as `i32` or `bf16`. For a pointer, this is the type pointed to."""
    is_pointer: bool = False

    @property
    def is_float(self) -> bool:
        return not self.is_pointer and "f" in self.element


@dataclass
class Block:
    parameters: list[str] = field(default_factory=list)
    operations: list["Operation"] = field(default_factory=list)


Region = dict[str, Block]
"""A region's blocks, by label. The entry block's label is empty."""


@dataclass(eq=False)
class Operation:
    name: str
    results: list[str]
    operands: list[str]
    text: str
    """The text after the operation's name, without its regions."""
    types: list[Type]
    """The types named in `text`, in order. The last is usually the type of the result."""
    regions: list[Region] = field(default_factory=list)

    @property
    def size(self) -> int:
        return max((math.prod(kind.shape) for kind in self.types), default=1)

    @property
    def symbol(self) -> str:
        """The name of the function that this operation defines or calls."""
        return _SYMBOL.findall(self.text)[0]  # type: ignore[no-any-return]

    @property
    def words(self) -> list[str]:
        """The words of `text`.

        The first word is a comparison's predicate, an atomic's operator or a grid's axis.
        """
        return re.findall(r"\w+", self.text)

    def number(self, attribute: str) -> int:
        return int(re.findall(rf"\b{attribute} = (-?\d+)", self.text)[0])

    def targets(self) -> list[tuple[str, list[str]]]:
        """Return the labels that this operation may branch to, each with its arguments."""
        found = re.findall(r"(\^\w+)(\([^:]*)?", self.text)
        return [(label, _NAME.findall(arguments)) for label, arguments in found]

    def inside(self) -> Iterator["Operation"]:
        """Yield the operations in this operation's regions, at any depth."""
        for region in self.regions:
            for block in region.values():
                for operation in block.operations:
                    yield operation
                    yield from operation.inside()


def parse(text: str) -> dict[str, Operation]:
    """Return the functions of a module, by symbol."""
    outside = Block()
    opened: list[tuple[Operation, Block]] = []
    """Each operation whose region is being read, with the block that holds it."""
    block = outside
    for line in map(str.strip, text.splitlines()):
        if line.startswith("^"):
            label = re.split(r"[(:]", line)[0]
            if block.operations:
                block = opened[-1][0].regions[-1][label] = Block()
            block.parameters = _NAME.findall(line)
        elif line.startswith("}"):
            operation, block = opened.pop()
            if line.endswith("{"):
                opened.append((operation, block))
                operation.regions.append({"": (block := Block())})
        elif head := _HEAD.match(line):
            block.operations.append(operation := _operation(*head.groups("")))
            if line.endswith("{"):
                opened.append((operation, block))
                operation.regions.append({"": (block := Block(_take_parameters(operation)))})
    functions = (found for found in outside.operations[0].inside() if found.name == "tt.func")
    return {function.symbol: function for function in functions}


def _operation(results: str, name: str, text: str) -> Operation:
    names = []
    for result in filter(None, results.split(", ")):
        stem, _, count = result.partition(":")
        names += [f"{stem}#{place}" for place in range(int(count))] if count else [stem]
    bare = re.sub(r"\{[^{}]*\}", "", _SYMBOL.sub("", _STRING.sub("", text)))
    types = []
    for shape, pointers, element in _TYPE.findall(bare.partition(": ")[2]):
        if pointers.count("<") > 1 or element.startswith("!"):
            raise NotComputable(f"{name} has a type that is not a number or a pointer to one")
        types.append(Type(tuple(map(int, shape.split("x")[:-1])), element, bool(pointers)))
    return Operation(name, names, _NAME.findall(bare), text, types)


def _take_parameters(operation: Operation) -> list[str]:
    """Remove the entry block's parameters from an operation's operands, and return them.

    The text of a function or a loop lists those parameters among its operands.
    """
    if operation.name == "tt.func":
        parameters, operation.operands = operation.operands, []
        return parameters
    parameters = re.findall(rf"({_NAME.pattern}) = ", operation.text)
    operation.operands = [name for name in operation.operands if name not in parameters]
    return parameters
