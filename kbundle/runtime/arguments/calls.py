"""Describes one call of a kernel: its converted arguments, its device and its stream."""

import ctypes
import numbers
import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from kbundle.model.candidates import NONE, Value
from kbundle.model.dtypes import dtype_named
from kbundle.model.errors import ArgumentError, Error, suggestion
from kbundle.model.expressions import MAX_ALIGNMENT
from kbundle.model.requests import NO_OVERRIDES, Overrides, Request
from kbundle.model.rules import Rules
from kbundle.runtime.arguments.arrays import Array
from kbundle.runtime.arguments.foreign import HOST_ARRAY, adopt, is_numpy
from kbundle.runtime.devices.current import current_device
from kbundle.runtime.devices.device import ArgumentProblem, Device

LAUNCH_KEYWORDS = ("stream", "grid", "block", "shared")


@dataclass(frozen=True)
class Call:
    rules: Rules
    pinned: Mapping[str, Value]
    """The parameters that `specialize` has fixed."""
    args: tuple[Any, ...]
    device: Device
    stream: int
    overrides: Overrides = NO_OVERRIDES

    @classmethod
    def of(
        cls,
        rules: Rules,
        pinned: Mapping[str, Value],
        args: Sequence[Any],
        stream: Any,
        sizes: Overrides,
        *,
        launching: bool,
    ) -> "Call":
        """Convert a call's arguments, and pick its device: its arrays', or else the current one.

        `launching` is False for `warm` and `resolve`, which accept placeholders and do not wait for
        the streams that produced the arrays.
        """
        if rules.args and len(args) != len(rules.args):
            raise ArgumentError(
                f"{rules.name} takes {len(rules.args)} arguments ({', '.join(rules.args)}), "
                f"but got {len(args)}.",
                _clash_fix(rules.args[len(args) :]) or "Pass one value for each of those names.",
            )
        adopted = adopt(args, stream)
        for index, value in enumerate(adopted.args):
            if isinstance(value, ArgumentProblem):
                raise argument_error(rules, index, value)
        homes = (a.device for a in adopted.args if isinstance(a, Array) and a.device is not None)
        device = current_device(next(homes, None))
        call = cls(rules, pinned, adopted.args, device, adopted.stream, sizes)
        call.check_arrays(launching=launching)
        if launching:
            adopted.order()
        return call

    def check_arrays(self, *, launching: bool) -> None:
        for index, value in enumerate(self.args):
            if isinstance(value, Array) and (
                problem := self.device.array_problem(value.device, launching=launching)
            ):
                raise self.error(index, problem)

    @property
    def types(self) -> tuple[object, ...]:
        """Everything about the arguments that the type checks depend on."""
        ranked = self.rules.passes_extents
        return tuple(
            (value._kind, ranked and len(value.shape)) if isinstance(value, Array) else type(value)
            for value in self.args
        )

    @property
    def values(self) -> tuple[Any, ...]:
        """The values to pack. An array gives its address, and its shape and strides if needed."""

        def value(argument: Any) -> Any:
            if not isinstance(argument, Array):
                return 0 if argument is None else argument
            if self.rules.passes_extents:
                return argument.address, argument.shape, argument.strides
            return argument.address

        return tuple(map(value, self.args))

    def request(self) -> Request:
        """Reduce the call to the facts that decide its candidate."""
        facts = {}
        for name in self.rules.facts:
            argument, _, what = name.partition(".")
            value = self.args[index := self.rules.args.index(argument)]
            if isinstance(found := fact(value, what), ArgumentProblem):
                raise self.error(index, found)
            if found is not NotImplemented:
                facts[name] = found
        return Request(self.rules.name, self.device.profile, self.pinned, facts, *self.overrides)

    def error(self, index: int, problem: ArgumentProblem) -> Error:
        return argument_error(self.rules, index, problem)


def argument_error(rules: Rules, index: int, problem: ArgumentProblem) -> Error:
    name = f"{rules.args[index]!r}" if index < len(rules.args) else f"{index}"
    return problem.error(f"{rules.name}: argument {name} {problem.cause}.", problem.fix)


def in_order(rules: Rules, args: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[Any, ...]:
    """Return all of a call's arguments in positional order, including those given by keyword."""
    rest = rules.args[len(args) :]
    if len(named) == len(rest):
        with suppress(KeyError):
            return *args, *map(named.__getitem__, rest)
    for name in named:
        if name not in rules.args:
            raise no_argument(rules, name)
        if name not in rest:
            raise ArgumentError(f"{rules.name}: argument {name!r} is given twice.", "Drop one.")
    missing = [name for name in rest if name not in named]
    fix = _clash_fix(missing) or f"Pass each of its arguments: {', '.join(rules.args)}."
    raise ArgumentError(f"{rules.name}: the call lacks {', '.join(map(repr, missing))}.", fix)


def _clash_fix(missing: Sequence[str]) -> str:
    """Return advice if a missing argument is named like a launch keyword, or else ""."""
    clash = next((name for name in missing if name in LAUNCH_KEYWORDS), None)
    return f"Pass {clash!r} by position, since {clash}= sets the launch's {clash}." if clash else ""


def no_argument(rules: Rules, name: str) -> ArgumentError:
    hint = suggestion(name, rules.args) if rules.args else "Name them in the recipe's `args`."
    return ArgumentError(f"{rules.name} has no argument {name!r}.", hint)


def number(value: Any) -> bool | int | float | None:
    """Convert a Python or NumPy scalar to a Python number. Return None for anything else."""
    if type(value) in (bool, int, float):
        return value  # type: ignore[no-any-return]
    if is_numpy(value):
        plain = value.item() if type(value).__name__ != "ndarray" else None
        return plain if isinstance(plain, int | float) else None
    if isinstance(value, numbers.Integral):
        return operator.index(value)
    if type(value).__name__ == "CUdeviceptr":
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else None


def unboxed(value: Any) -> Any:
    """Return the value inside a ctypes scalar. Anything else is returned as it is."""
    return (value.value or 0) if isinstance(value, ctypes._SimpleCData) else value


def fact(value: Any, what: str) -> Any:
    """Return what an expression reads as `value.what`, or NotImplemented if it has no such fact."""
    if isinstance(value, Array):
        if what == "alignment":
            return _alignment(value.address)
        found = getattr(value, what) if what else True
        return NotImplemented if found is None else found
    if is_numpy(value) and value.ndim:
        return HOST_ARRAY
    scalar = number(unboxed(value))
    if not what:
        return True if scalar is None and value is not None else scalar
    if what == "alignment" and (value is None or isinstance(scalar, int)):
        return _alignment(int(scalar or 0))
    if what == "dtype" and value is None:
        return NONE
    if what == "dtype" and isinstance(value, ctypes._SimpleCData):
        return dtype_named(type(value).__name__.removeprefix("c_")) or NotImplemented
    if what == "dtype" and scalar is not None:
        python = {bool: "bool", int: "int32", float: "float32"}[type(scalar)]
        return value.dtype.name if is_numpy(value) else python
    return NotImplemented


def _alignment(address: int) -> int:
    address |= MAX_ALIGNMENT
    return address & -address
