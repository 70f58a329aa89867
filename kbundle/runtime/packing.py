"""Checks a call's arguments against a function's real signature, and lays them out for the driver.

What depends only on an argument's type is checked once, here. What depends on its value is
checked by `struct` and by the converters, on every launch.
"""

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from kbundle.model.code import Function, Parameter
from kbundle.model.errors import ArgumentError, Error
from kbundle.runtime.arrays import Array
from kbundle.runtime.calls import Call, argument_error, number
from kbundle.runtime.foreign import HOST_ARRAY, is_numpy

ALIGNMENT = 128
"""Enough for a tensor map, the most demanding of parameters."""
CODES = {
    "bool": "?",
    "float16": "e",
    "bfloat16": "H",
    "float32": "f",
    "float64": "d",
    "int8": "b",
    "int16": "h",
    "int32": "i",
    "int64": "q",
    "uint8": "B",
    "uint16": "H",
    "uint32": "I",
    "uint64": "Q",
}
_REFUSALS = (struct.error, OverflowError, ValueError, TypeError)
Converter = Callable[[Any], Any]


class _Misfit(ValueError):
    """Completes the sentence "argument x ..."."""


class Packing:
    """Arguments come first in the buffer, in order, so that one `struct` call writes them all."""

    def __init__(self, call: Call, function: Function) -> None:
        self._rules = call.rules
        self._visible = [p for p in function.parameters if p.takes_argument]
        if len(call.args) != len(self._visible):
            raise ArgumentError(
                f"{call.rules.name} takes {len(self._visible)} arguments "
                f"({', '.join(p.type for p in self._visible)}), but got {len(call.args)}."
            )
        self.converters: list[tuple[int, Converter]] = []
        self._codes: list[str] = []
        layout = "<"
        self.offsets: dict[int, int] = {}
        """Where each parameter's value is, by its position in the signature."""
        hidden: dict[int, bytes] = {}
        for position, parameter in enumerate(function.parameters):
            index = len(self._codes) - (not parameter.takes_argument)
            try:
                if parameter.takes_argument:
                    step = (
                        ALIGNMENT if parameter.size > 16 else 1 << (parameter.size - 1).bit_length()
                    )
                    layout += f"{-struct.calcsize(layout) % step}x"
                    self.offsets[position] = struct.calcsize(layout)
                    self._codes.append(self._admit(call, index, parameter))
                    layout += self._codes[-1]
                else:
                    hidden[position] = _hidden(parameter, call.args[index] if index >= 0 else None)
            except _Misfit as misfit:
                raise call.error(index, str(misfit)) from None
        _check_ranks(call, function)
        self.layout = struct.Struct(layout)
        self.initial = bytes(self.layout.size)
        """A buffer's first contents: room for the arguments, then the hidden parameters."""
        for position, data in hidden.items():
            self.initial += bytes(-len(self.initial) % 8)
            self.offsets[position] = len(self.initial)
            self.initial += data

    def convert(self, values: Sequence[Any]) -> Sequence[Any]:
        converted = list(values)
        for index, converter in self.converters:
            converted[index] = converter(converted[index])
        return converted

    def pack(self, values: Sequence[Any]) -> bytes:
        try:
            return self.layout.pack(*self.convert(values))
        except _REFUSALS:
            raise self._blame(values) from None

    def _blame(self, values: Sequence[Any]) -> Error:
        converters = dict(self.converters)
        for index, (value, code) in enumerate(zip(values, self._codes, strict=True)):
            try:
                struct.pack("<" + code, converters[index](value) if index in converters else value)
            except _Misfit as misfit:
                return argument_error(self._rules, index, str(misfit))
            except _REFUSALS:
                cause = f"is {value!r:.80}, which does not fit `{self._visible[index].type}`"
                return argument_error(self._rules, index, cause)
        raise AssertionError("each argument can be packed, but not all of them")

    def _admit(self, call: Call, index: int, parameter: Parameter) -> str:
        """Check an argument's type, and return its `struct` code."""
        value = call.args[index]
        code = "Q"
        converter: Converter | None = None
        if parameter.kind == "pointer":
            strided = index < len(call.rules.args) and call.rules.args[index] in call.rules.strided
            _check_pointer(parameter, value, strided or parameter.any_strides)
            converter = int if type(value).__name__ == "CUdeviceptr" else None
        elif parameter.kind == "scalar" and parameter.dtype in CODES:
            _check_scalar(parameter, value)
            code = CODES[parameter.dtype]
            converter = {"bool": _boolean, "bfloat16": _bfloat16}.get(parameter.dtype)
            if converter is None and is_numpy(value) and isinstance(number(value), bool):
                converter = int
        else:
            if value is None or isinstance(value, Array):
                raise _Misfit(_expected(parameter, value, f"its {parameter.size} bytes, by value"))
            code, converter = f"{parameter.size}s", partial(_by_value, parameter)
        if parameter.multiple_of > 1:
            converter = partial(_multiple, parameter)
        if converter:
            self.converters.append((index, converter))
        return code


class Buffer:
    """Storage for one launch's parameters. The bindings release the GIL, so it is never shared."""

    def __init__(self, packing: Packing) -> None:
        self._storage = ctypes.create_string_buffer(len(packing.initial) + ALIGNMENT)
        start = -ctypes.addressof(self._storage) % ALIGNMENT
        base = ctypes.addressof(self._storage) + start
        self.values = memoryview(self._storage).cast("B")[start:]
        self.write(0, packing.initial)
        offsets = [offset for _, offset in sorted(packing.offsets.items())]
        self._pointers = (ctypes.c_void_p * len(offsets))(*(base + offset for offset in offsets))
        self.address = ctypes.addressof(self._pointers) if offsets else 0

    def write(self, offset: int, data: bytes) -> None:
        self.values[offset : offset + len(data)] = data


def _expected(parameter: Parameter, value: Any, wanted: str) -> str:
    found = "an array" if isinstance(value, Array) else f"{value!r:.60}"
    return f"is {found}, but the kernel takes `{parameter.type}`. Pass {wanted}"


def _check_pointer(parameter: Parameter, value: Any, strided: bool) -> None:
    if isinstance(value, Array):
        if parameter.dtype and value.dtype and value.dtype != parameter.dtype:
            raise _Misfit(
                f"holds {value.dtype}, but the kernel takes `{parameter.type}`. "
                f"Pass an array of {parameter.dtype}"
            )
        if not (value.contiguous or strided):
            raise _Misfit(
                f"is a strided view (shape {value.shape}, strides {value.strides}). Pass a "
                "contiguous copy, or list it in `strided` if the kernel follows its strides"
            )
    elif is_numpy(value) and value.ndim:
        raise _Misfit(HOST_ARRAY.cause)
    elif value is not None and type(number(value)) is not int:
        raise _Misfit(_expected(parameter, value, "a device array, an address or None"))


def _check_scalar(parameter: Parameter, value: Any) -> None:
    scalar = number(value)
    if scalar is None:
        raise _Misfit(_expected(parameter, value, "a number"))
    if isinstance(scalar, float) and "float" not in (parameter.dtype or ""):
        raise _Misfit(_expected(parameter, value, "an integer"))


def _check_ranks(call: Call, function: Function) -> None:
    index = -1
    ranks: dict[int, int] = {}
    for parameter in function.parameters:
        index += parameter.takes_argument
        if parameter.kind == "shape":
            ranks[index] = parameter.axis + 1
    for index, rank in ranks.items():
        if (found := len(call.args[index].shape)) != rank:
            raise call.error(index, f"has {found} dimensions, but the kernel takes {rank}")


def _hidden(parameter: Parameter, array: Any) -> bytes:
    if parameter.kind == "scratch":
        return bytes(parameter.size)
    if not isinstance(array, Array) or parameter.axis >= len(array.shape):
        raise _Misfit(f"must be an array of at least {parameter.axis + 1} dimensions")
    value = (array.shape if parameter.kind == "shape" else array.strides)[parameter.axis]
    if value % parameter.multiple_of or not 0 <= value < 1 << (8 * parameter.size - 1):
        raise _Misfit(
            f"has {parameter.kind} {value} on axis {parameter.axis}, but the kernel is compiled "
            f"for a `{parameter.type}` that is a multiple of {parameter.multiple_of}, 0 or more"
        )
    return value.to_bytes(parameter.size, "little")


def _multiple(parameter: Parameter, value: Any) -> int:
    if int(value) % (step := parameter.multiple_of):
        if parameter.kind == "pointer":
            raise _Misfit(f"is not aligned to {step} bytes, as the kernel is compiled to assume")
        raise _Misfit(f"is {value}, but the kernel is compiled to assume a multiple of {step}")
    return int(value)


def _boolean(value: Any) -> bool:
    if value not in (0, 1):
        raise ValueError(value)
    return bool(value)


def _bfloat16(value: Any) -> int:
    real = float(value)
    if real and math.isfinite(real):
        # Round once, to nearest even. Going through float32 first would round twice.
        step = 2.0 ** max(math.frexp(real)[1] - 8, -133)
        real = math.copysign(round(real / step) * step, real)
    return int.from_bytes(struct.pack("<f", real)[2:], "little")


def _by_value(parameter: Parameter, value: Any) -> bytes:
    if type(value).__name__ == "CUtensorMap":
        data = ctypes.string_at(value.getPtr(), 128)
    elif is_numpy(value):
        data = value.tobytes()
    else:
        try:
            data = bytes(memoryview(value))
        except TypeError:
            wanted = "a ctypes structure, a NumPy record, a CUtensorMap or bytes"
            raise _Misfit(_expected(parameter, value, wanted)) from None
    if len(data) != parameter.size:
        raise _Misfit(f"has {len(data)} bytes, but `{parameter.type}` has {parameter.size}")
    return data
