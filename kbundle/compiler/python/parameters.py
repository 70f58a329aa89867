"""Turns the types in a `signature` into the parameters of a compiled function."""

from collections.abc import Sequence
from dataclasses import replace

from kbundle.binaries.cubin import ParameterSlot
from kbundle.compiler.python.loading import Rejected
from kbundle.model.code import Function, Parameter
from kbundle.model.errors import CompileError


def parse_multiple(name: str, digits: str | None) -> int:
    """Parse the number after a colon in a signature, which must be a power of two."""
    if (number := int(digits or 1)).bit_count() != 1 or number >= 1 << 31:
        raise Rejected(f"signature.{name}: {number} is not a power of two. Write one, such as 16.")
    return number


def with_parameters(
    function: Function, slots: Sequence[ParameterSlot], parameters: list[Parameter]
) -> Function:
    """Return `function` with these parameters, at the offsets in the cubin's parameter table."""
    expected, found = [p.size for p in parameters], [slot.size for slot in slots]
    if expected != found:
        raise CompileError(
            f"{function.symbol} was compiled with parameters of {found} bytes, where kbundle "
            f"expects {expected}.",
            "Upgrade kbundle, or install the compiler that its extra names.",
        )
    pairs = zip(parameters, slots, strict=True)
    return replace(function, parameters=tuple(replace(p, offset=slot.offset) for p, slot in pairs))
