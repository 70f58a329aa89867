"""One call of a kernel: its arguments in kbundle's terms, its device and its stream."""

import numbers
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kbundle.model.candidates import Value
from kbundle.model.code import Dim3
from kbundle.model.errors import ArgumentError, Error
from kbundle.model.expressions import MAX_ALIGNMENT
from kbundle.model.requests import Request
from kbundle.model.rules import Rules
from kbundle.runtime.arrays import Array
from kbundle.runtime.device import Device
from kbundle.runtime.dry import current_device
from kbundle.runtime.foreign import HOST_ARRAY, Unusable, adopt, is_numpy
from kbundle.runtime.geometry import amount, dimensions


@dataclass(frozen=True)
class Call:
    rules: Rules
    pinned: Mapping[str, Value]
    args: tuple[Any, ...]
    device: Device
    stream: int
    grid: Dim3 | None = None
    block: Dim3 | None = None
    shared: int | None = None

    @classmethod
    def of(
        cls,
        rules: Rules,
        pinned: Mapping[str, Value],
        args: Sequence[Any],
        stream: Any,
        shape: tuple[Any, Any, Any],
        *,
        launching: bool,
    ) -> "Call":
        """The call goes to the device that its arrays are on, or else to the current one."""
        if rules.args and len(args) != len(rules.args):
            raise ArgumentError(
                f"{rules.name} takes {len(rules.args)} arguments ({', '.join(rules.args)}), "
                f"but got {len(args)}."
            )
        adopted = adopt(args, stream)
        for index, value in enumerate(adopted.args):
            if isinstance(value, Unusable):
                raise argument_error(rules, index, value.cause, value.error)
        homes = (a.device for a in adopted.args if isinstance(a, Array) and a.device is not None)
        grid, block, shared = shape
        call = cls(
            rules=rules,
            pinned=pinned,
            args=adopted.args,
            device=current_device(next(homes, None)),
            stream=adopted.stream,
            grid=dimensions("grid", grid),
            block=dimensions("block", block),
            shared=None if shared is None else amount("shared", shared),
        )
        call.check_arrays(launching=launching)
        if launching:
            adopted.order()
        return call

    def check_arrays(self, *, launching: bool) -> None:
        for index, value in enumerate(self.args):
            if not isinstance(value, Array) or value.device == self.device.ordinal:
                continue
            if value.device is not None:
                cause = f"is on GPU {value.device}, but the launch is on GPU {self.device.ordinal}"
                raise self.error(index, f"{cause}. Move it there")
            if launching:
                cause = "is a placeholder, which only `warm`, `resolve` and a dry run can take"
                raise self.error(index, f"{cause}. Pass device memory")

    @property
    def values(self) -> tuple[Any, ...]:
        """The arguments with each array replaced by its address."""
        return tuple(
            value.address if isinstance(value, Array) else 0 if value is None else value
            for value in self.args
        )

    def request(self) -> Request:
        facts = {}
        for fact in self.rules.facts:
            name, _, what = fact.partition(".")
            value = self.args[index := self.rules.args.index(name)]
            if is_numpy(value) and value.ndim:
                raise self.error(index, HOST_ARRAY.cause)
            if (found := _fact(value, what)) is not NotImplemented:
                facts[fact] = found
        profile = self.device.profile
        return Request(
            self.rules.name, profile, self.pinned, facts, self.grid, self.block, self.shared
        )

    def error(self, index: int, cause: str, kind: type[Error] = ArgumentError) -> Error:
        return argument_error(self.rules, index, cause, kind)


def argument_error(
    rules: Rules, index: int, cause: str, kind: type[Error] = ArgumentError
) -> Error:
    name = f"{rules.args[index]!r}" if index < len(rules.args) else f"{index}"
    return kind(f"{rules.name}: argument {name} {cause}.")


def number(value: Any) -> bool | int | float | None:
    """A Python or NumPy scalar as a Python one, or None for anything else."""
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


def _fact(value: Any, what: str) -> Any:
    if isinstance(value, Array):
        if what == "alignment":
            return _alignment(value.address)
        found = getattr(value, what) if what else True
        return NotImplemented if found is None else found
    scalar = number(value)
    if not what:
        return True if scalar is None and value is not None else scalar
    if what == "alignment" and (value is None or isinstance(scalar, int)):
        return _alignment(int(scalar or 0))
    if what == "dtype" and scalar is not None:
        python = {bool: "bool", int: "int32", float: "float32"}[type(scalar)]
        return value.dtype.name if is_numpy(value) else python
    return NotImplemented


def _alignment(address: int) -> int:
    address |= MAX_ALIGNMENT
    return address & -address
