"""Checks a call's arguments against a function's real signature, and lays them out for the driver.

Checks that depend only on an argument's type run once, when a `Packing` is made. Checks that depend
on its value run at every launch, in `struct` and in the converters.
"""

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from kbundle.model.code import Function, Parameter
from kbundle.model.errors import ArgumentError, Error
from kbundle.model.rules import Rules
from kbundle.runtime.arguments.arrays import Array
from kbundle.runtime.arguments.calls import Call, argument_error, number
from kbundle.runtime.arguments.foreign import HOST_ARRAY, is_numpy
from kbundle.runtime.devices.device import ArgumentProblem

ALIGNMENT = 128
"""The alignment of a tensor map, which is the strictest of any parameter."""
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
PACKING_ERRORS = (struct.error, OverflowError, ValueError, TypeError)
Converter = Callable[[Any], Any]
_Extents = tuple[int, tuple[int, ...], tuple[int, ...]]
"""An array's address, shape and strides."""


class _BadArgument(ValueError):
    """Raised by a check or a converter, which does not know the argument's name."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.problem = ArgumentProblem(cause, fix)


class Field(NamedTuple):
    """One parameter that is filled from an argument."""

    position: int
    argument: int
    parameter: Parameter
    code: str
    """The parameter's format code in `struct`."""
    convert: Converter | None

    def value(self, values: Sequence[Any]) -> Any:
        return self.convert(values[self.argument]) if self.convert else values[self.argument]


class Packing:
    """The layout of a function's parameters in a buffer.

    The parameters that come from arguments are first, in order, so that one `struct` call writes
    them all.
    """

    def __init__(self, rules: Rules, function: Function, fields: Sequence[Field]) -> None:
        """`fields` has no entry for a scratch pointer, which the launch fills in."""
        self._rules, self._fields = rules, fields
        self.offsets: dict[int, int] = {}
        """The offset of each parameter's value, by its position in the signature."""
        layout = "<"
        for field in fields:
            size = field.parameter.size
            step = ALIGNMENT if size > 16 else 1 << (size - 1).bit_length()
            layout += f"{-struct.calcsize(layout) % step}x"
            self.offsets[field.position] = struct.calcsize(layout)
            layout += field.code
        self.layout = struct.Struct(layout)
        self.size = self.layout.size
        self.scratch: list[tuple[int, int]] = []
        """The offset of each scratch pointer, and the bytes that it needs for each block."""
        for position, parameter in enumerate(function.parameters):
            if position not in self.offsets and parameter.kind != "none":
                self.offsets[position] = offset = self.size + -self.size % 8
                self.size = offset + parameter.size
                if parameter.scratch:
                    self.scratch.append((offset, parameter.scratch))
        skips = any(parameter.kind == "none" for parameter in function.parameters)
        self.converts = skips or any(field.convert for field in fields)
        """Whether values must go through `convert` before `layout` can pack them."""

    @classmethod
    def checked(cls, call: Call, function: Function) -> "Packing":
        """Check a call's argument types, and return the layout for all calls with those types."""
        visible = [p for p in function.parameters if p.takes_argument]
        if len(call.args) != len(visible):
            raise ArgumentError(
                f"{call.rules.name} takes {len(visible)} arguments "
                f"({', '.join(p.type for p in visible)}), but got {len(call.args)}.",
                "Pass one argument for each of those parameters.",
            )
        fields, index = [], -1
        for position, parameter in enumerate(function.parameters):
            index += parameter.takes_argument
            try:
                if parameter.kind == "none" and call.args[index] is not None:
                    raise _BadArgument(
                        "must be None, as this candidate is compiled to assume",
                        "Pass None, or use a candidate that is compiled for a value there.",
                    )
                if parameter.kind not in ("scratch", "none"):
                    fields.append(
                        Field(
                            position, index, parameter, *_code_and_converter(call, index, parameter)
                        )
                    )
            except _BadArgument as bad:
                raise call.error(index, bad.problem) from None
        _check_ranks(call, fields)
        return cls(call.rules, function, fields)

    def convert(self, values: Sequence[Any]) -> Sequence[Any]:
        return [
            convert(values[index]) if convert else values[index]
            for _, index, _, _, convert in self._fields
        ]

    def pack(self, values: Sequence[Any]) -> bytes:
        try:
            return self.layout.pack(*self.convert(values))
        except PACKING_ERRORS:
            raise self._packing_error(values) from None

    def _packing_error(self, values: Sequence[Any]) -> Error:
        """Find the argument that could not be packed, and return the error that names it."""
        for field in self._fields:
            try:
                struct.pack("<" + field.code, field.value(values))
            except _BadArgument as bad:
                return argument_error(self._rules, field.argument, bad.problem)
            except PACKING_ERRORS:
                found = f"{values[field.argument]!r:.80}"
                cause = f"is {found}, which does not fit `{field.parameter.type}`"
                problem = ArgumentProblem(cause, "Pass a value in the range of that type.")
                return argument_error(self._rules, field.argument, problem)
        raise AssertionError("each argument can be packed, but not all of them")


class Buffer:
    """Storage for one launch's parameters.

    Two threads never use a buffer at once, because the bindings release the GIL during a launch.
    """

    def __init__(self, packing: Packing) -> None:
        self._storage = ctypes.create_string_buffer(packing.size + ALIGNMENT)
        start = -ctypes.addressof(self._storage) % ALIGNMENT
        base = ctypes.addressof(self._storage) + start
        self.values = memoryview(self._storage).cast("B")[start:]
        offsets = [offset for _, offset in sorted(packing.offsets.items())]
        self._pointers = (ctypes.c_void_p * len(offsets))(*(base + offset for offset in offsets))
        self.address = ctypes.addressof(self._pointers) if offsets else 0

    def write(self, offset: int, data: bytes) -> None:
        self.values[offset : offset + len(data)] = data


def _code_and_converter(
    call: Call, index: int, parameter: Parameter
) -> tuple[str, Converter | None]:
    """Check an argument's type, and return its `struct` code and its converter."""
    value = call.args[index]
    code = "Q"
    convert: Converter | None = None
    if parameter.kind in ("shape", "stride"):
        if not isinstance(value, Array) or parameter.axis >= len(value.shape):
            raise _BadArgument(
                f"must be an array of at least {parameter.axis + 1} dimensions",
                "Pass an array with as many dimensions as the kernel takes.",
            )
        code = CODES[f"int{8 * parameter.size}"]
        return code, partial(_extent, parameter)
    if parameter.kind == "untyped" and not _is_untyped_address(parameter, value):
        return f"{parameter.size}s", partial(_by_value, parameter)
    if parameter.may_be_address:
        strided = index < len(call.rules.args) and call.rules.args[index] in call.rules.strided
        _check_pointer(parameter, value, strided or parameter.any_strides)
        if value is not None and not isinstance(value, Array) and _infers_from(call, index):
            raise _BadArgument(
                "is an address, whose element type `ctype` cannot read",
                "Use `specialize` to give the type.",
            )
        if call.rules.passes_extents and isinstance(value, Array):
            return code, partial(_address, parameter)
        convert = int if type(value).__name__ == "CUdeviceptr" else None
    elif parameter.kind == "scalar" and parameter.dtype in CODES:
        _check_scalar(parameter, value)
        code = CODES[parameter.dtype]
        convert = {"bool": _boolean, "bfloat16": _bfloat16}.get(parameter.dtype)
        if convert is None and is_numpy(value) and isinstance(number(value), bool):
            convert = int
    else:
        if value is None or isinstance(value, Array):
            raise _wrong_type(parameter, value, f"its {parameter.size} bytes, by value")
        code, convert = f"{parameter.size}s", partial(_by_value, parameter)
    if parameter.multiple_of > 1:
        convert = partial(_multiple, parameter)
    return code, convert


def _infers_from(call: Call, index: int) -> bool:
    """Whether this argument's element type chose one of the `params`."""
    read = {f"{name}.dtype" for name in call.rules.args[index : index + 1]}
    return any(name not in call.pinned and read & e.reads for name, e in call.rules.infer.items())


def _is_untyped_address(parameter: Parameter, value: Any) -> bool:
    """Whether the value for an untyped parameter is an address, and not data with its own size.

    A bare Python number is neither, so it is refused.
    """
    if isinstance(value, int | float) and not is_numpy(value):
        bits = 8 * parameter.size
        sized = f"numpy.{'float' if isinstance(value, float) else 'int'}{bits}({value!r})"
        raise _BadArgument(
            f"is the bare number {value!r}, and only its size is known ({parameter.size} bytes)",
            f"Pass a NumPy or ctypes scalar of the kernel's type, such as {sized}"
            + (", or ctypes.c_void_p for an address" if bits == 64 else "")
            + ". Or give the table a `signature`.",
        )
    if is_numpy(value) and value.ndim and parameter.size == 8 and not value.dtype.fields:
        raise _BadArgument(HOST_ARRAY.cause, HOST_ARRAY.fix)
    is_address = value is None or isinstance(value, Array) or type(value).__name__ == "CUdeviceptr"
    if is_address and parameter.size != 8:
        raise _wrong_type(parameter, value, "a NumPy or ctypes value of that size")
    return is_address


def _wrong_type(parameter: Parameter, value: Any, wanted: str) -> _BadArgument:
    found = "an array" if isinstance(value, Array) else f"{value!r:.60}"
    return _BadArgument(f"is {found}, but the kernel takes `{parameter.type}`", f"Pass {wanted}.")


def _check_pointer(parameter: Parameter, value: Any, strided: bool) -> None:
    if isinstance(value, Array):
        if parameter.dtype and value.dtype and value.dtype != parameter.dtype:
            raise _BadArgument(
                f"holds {value.dtype}, but the kernel takes `{parameter.type}`",
                f"Pass an array of {parameter.dtype}.",
            )
        if not (value.contiguous or strided):
            raise _BadArgument(
                f"is a strided view (shape {value.shape}, strides {value.strides})",
                "Pass a contiguous copy, or list it in `strided` if the kernel follows its "
                "strides.",
            )
    elif is_numpy(value) and value.ndim:
        raise _BadArgument(HOST_ARRAY.cause, HOST_ARRAY.fix)
    elif value is not None and type(number(value)) is not int:
        raise _wrong_type(parameter, value, "a device array, an address or None")


def _check_scalar(parameter: Parameter, value: Any) -> None:
    scalar = number(value)
    if scalar is None:
        raise _wrong_type(parameter, value, "a number")
    if isinstance(scalar, float) and "float" not in (parameter.dtype or ""):
        raise _wrong_type(parameter, value, "an integer")


def _check_ranks(call: Call, fields: list[Field]) -> None:
    ranks = {f.argument: f.parameter.axis + 1 for f in fields if f.parameter.kind == "shape"}
    for index, rank in ranks.items():
        if (found := len(call.args[index].shape)) != rank:
            cause = f"has {found} dimensions, but the kernel takes {rank}"
            raise call.error(index, ArgumentProblem(cause, f"Reshape it to {rank}."))


def _address(parameter: Parameter, array: _Extents) -> int:
    return _multiple(parameter, array[0])


def _extent(parameter: Parameter, array: _Extents) -> int:
    _, shape, strides = array
    value = (shape if parameter.kind == "shape" else strides)[parameter.axis]
    if value % parameter.multiple_of or not 0 <= value < 1 << (8 * parameter.size - 1):
        raise _BadArgument(
            f"has {parameter.kind} {value} on axis {parameter.axis}, but the kernel is compiled "
            f"for a `{parameter.type}` that is a multiple of {parameter.multiple_of}, 0 or more",
            "Pass an array that meets this, or change the kernel's `signature`.",
        )
    return value


def _multiple(parameter: Parameter, value: Any) -> int:
    if int(value) % (step := parameter.multiple_of):
        if parameter.kind == "pointer":
            raise _BadArgument(
                f"is not aligned to {step} bytes, as the kernel is compiled to assume",
                "Pass an aligned copy, or compile the kernel without that assumption.",
            )
        raise _BadArgument(
            f"is {value}, but the kernel is compiled to assume a multiple of {step}",
            "Pass such a multiple, or compile the kernel without that assumption.",
        )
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
            raise _wrong_type(parameter, value, wanted) from None
    if len(data) != parameter.size:
        subject = "the parameter" if parameter.kind == "untyped" else f"`{parameter.type}`"
        raise _BadArgument(
            f"has {len(data)} bytes, but {subject} has {parameter.size}",
            "Pass a value with the kernel's own type and layout, padding included.",
        )
    return data
