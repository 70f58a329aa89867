"""Keeps the values that a program gives to `__device__` and `__constant__` variables."""

import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

from kbundle.model.code import Variable
from kbundle.model.errors import ArgumentError
from kbundle.runtime.arguments.calls import number
from kbundle.runtime.arguments.foreign import is_numpy
from kbundle.runtime.arguments.packing import CODES
from kbundle.runtime.launch.residency import Loaded


class _Value(NamedTuple):
    """A value as a number, as bytes, or both.

    A NumPy scalar has both: a `float` variable takes the number, and a `__half` takes the bytes.
    """

    number: bool | int | float | None
    data: bytes | None


class Assignments:
    """The values given to `set_global`, which are also written to each module that loads later."""

    def __init__(self) -> None:
        self._values: dict[str, _Value] = {}

    def assign(self, name: str, value: Any, declared: Iterable[Variable]) -> None:
        """Keep a copy of `value`, or raise if it does not fit every declaration."""
        frozen = _freeze(name, value)
        for variable in declared:
            _encode(variable, frozen)
        self._values[name] = frozen

    def apply(self, module: Loaded, only: str | None = None) -> None:
        for variable in module.variables:
            if variable.name in self._values and only in (None, variable.name):
                module.write(variable, _encode(variable, self._values[variable.name]))


def _freeze(name: str, value: Any) -> _Value:
    if is_numpy(value):
        return _Value(number(value), value.tobytes())
    if (scalar := number(value)) is not None:
        return _Value(scalar, None)
    try:
        return _Value(None, bytes(memoryview(value)))
    except TypeError:
        raise ArgumentError(
            f"set_global({name!r}): cannot use a {type(value).__name__}.",
            "Pass a number, a NumPy array or scalar, a ctypes structure or bytes.",
        ) from None


def _encode(variable: Variable, given: _Value) -> bytes:
    place = f"set_global({variable.name!r})"
    value, data = given
    if value is None or variable.dtype not in CODES:
        if data is None:
            raise ArgumentError(
                f"{place}: the variable is not a plain number.",
                f"Pass its {variable.size} bytes as a NumPy array or scalar.",
            )
        if len(data) != variable.size:
            raise ArgumentError(
                f"{place}: the variable has {variable.size} bytes and the value has {len(data)}.",
                "Pass data of the variable's own type and length.",
            )
        return data
    # PTX does not tell signed from unsigned, so either range is accepted.
    dtype = variable.dtype.removeprefix("u") if value < 0 else variable.dtype
    try:
        return struct.pack("<" + CODES[dtype], value)
    except (struct.error, OverflowError):
        kind = f"{8 * variable.size}-bit {'float' if 'float' in dtype else 'integer'}"
        fix = "Pass a number of that type, within its range."
        raise ArgumentError(f"{place}: {value!r} does not fit a {kind}.", fix) from None
