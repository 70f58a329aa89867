"""Describes a call of `triton.compile` as data that holds everything that shapes the code.

A function's text is scanned once. Later calls check by identity that nothing it read has changed.
Neither step hashes Triton, runs a tool, or asks the function for its `cache_key`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl
from triton.compiler import ASTSource

from kbundle.jits.triton.definitions import gather
from kbundle.jits.triton.functions import Watched, function_place
from kbundle.jits.triton.naming import NAME, Uncapturable, is_generated, kernel_name, target_of
from kbundle.jits.triton.settings import settings_of
from kbundle.jits.triton.values import Encoder
from kbundle.model.specializations import (
    Argument,
    Constant,
    Encoded,
    Group,
    Passed,
    Path,
    Specialization,
)


@dataclass(frozen=True)
class Described:
    specialization: Specialization
    watched: Watched
    """The constant globals that the kernel reads, for Triton's check that they do not change."""
    is_incomplete: bool


class _ReprArgument(NamedTuple):
    """What Triton hands to a function's `repr`."""

    constants: dict[str, Any]
    signature: dict[str, Any]


def describe(src: ASTSource, target: Any, options: dict[str, Any] | None) -> Described:
    function, encoder = src.fn, Encoder()
    # The kernel is named first, here and in its definitions, so that both number closures alike.
    encoder.encode(function)
    try:
        arguments = _arguments(src, encoder)
        changed, variables, assembler, files = settings_of(
            target, options, is_generated=is_generated(function)
        )
        encoded = {name: encode(value) for name, value in changed.items()}
        call = kernel_name(function), arguments, encoded, variables, _symbol(src), assembler, files
    except Uncapturable as error:
        raise Uncapturable(f"{kernel_name(function)}: {error}", *function_place(function)) from None
    gathered = gather(function, [item for _, item in encoder.named])
    wanted = Specialization(NAME, target_of(int(target.arch)), gathered.definitions, *call)
    return Described(
        wanted,
        dict(gathered.watched),
        encoder.may_be_incomplete() or gathered.encoder.may_be_incomplete(),
    )


def encode(value: Any) -> Encoded:
    """Encode one constant. A function or class of the program's is named, and not defined."""
    return _constant(value, Encoder())


def _constant(value: Any, encoder: Encoder) -> Encoded:
    # Triton wraps every constant but a tuple itself, so a wrapper around another changes nothing.
    if isinstance(value, tl.constexpr) and not isinstance(value.value, tuple):
        value = value.value
    return encoder.encode(value)


def _arguments(src: ASTSource, encoder: Encoder) -> dict[str, Argument]:
    constants, attributes = src.constants, src.attrs

    def visit(kind: Any, path: Path, parameter: Any) -> Argument:
        if path in constants or kind == "constexpr":
            value = constants.get(path)
            if attributes.get(path):
                raise Uncapturable("a constant has an attribute")
            if type(value) is int and value == 1 and not parameter.is_constexpr:
                return Passed("i32", is_one=True)
            return Constant(_constant(value, encoder))
        if isinstance(kind, tuple):
            items = tuple(visit(item, (*path, i), parameter) for i, item in enumerate(kind))
            fields = vars(type(kind)).get("_fields")
            return Group(items, type(kind).__name__, fields) if fields else Group(items)
        if not isinstance(kind, str):
            raise Uncapturable("it has neither a type nor a value")
        return Passed(kind, _divisibility(attributes.get(path, ())))

    arguments = {}
    for index, parameter in enumerate(src.fn.params):
        name = parameter.name
        try:
            arguments[name] = visit(src.signature.get(name), (index,), parameter)
        except Uncapturable as error:
            raise Uncapturable(f"argument {name}: {error}") from None
    return arguments


def _divisibility(attributes: Any) -> int:
    multiple = 1
    for name, value in attributes:
        if name != "tt.divisibility":
            raise Uncapturable(f"its attribute {name} cannot be described")
        multiple = value
    return multiple


def _symbol(src: ASTSource) -> str | None:
    function = src.fn
    names = function.arg_names
    constants = {names[path[0]]: value for path, value in src.constants.items() if len(path) == 1}
    symbol: str = function.repr(_ReprArgument(constants, src.signature)).rpartition(".")[2]
    return None if symbol == function.__qualname__.rpartition(".")[2] else symbol
