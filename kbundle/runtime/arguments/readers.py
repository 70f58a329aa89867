"""Quickly extracts from a call what dispatch and the type checks need, and the values to pack.

A reader function is generated for each tuple of argument types, since a loop over the arguments
would cost more than the launch. No text from a recipe goes into the generated code, only the
arguments' positions.
"""

import sys
from collections.abc import Callable
from typing import Any

from kbundle.model.expressions import MAX_ALIGNMENT
from kbundle.model.rules import Rules
from kbundle.runtime.arguments.arrays import Array
from kbundle.runtime.arguments.calls import fact
from kbundle.runtime.arguments.foreign import adopt
from kbundle.runtime.devices.current import current_device, substitutes
from kbundle.runtime.devices.device import Device
from kbundle.runtime.devices.streams import stream_handle, torch_stream

Kind = tuple[Any, ...]
"""A key that is equal for calls with the same `Call.types` and device, whatever their sizes."""
Reading = tuple[Kind, tuple[Any, ...], tuple[Any, ...], int]
"""A call's kind, its `varying_facts`, its `Call.values` and its stream's handle."""
Reader = Callable[[Any, tuple[Any, ...]], Reading]
"""A function that takes a call's stream and its arguments."""

# The types that need no conversion. Their module is no guide, since extension types that name no
# module claim to be from `builtins`.
_PLAIN = (Array, int, float, type(None), bytes, bytearray, memoryview)
_ALIGNMENT = f"(bits := {{address}} | {MAX_ALIGNMENT}) & -bits"
_ARRAY = {
    "": "True",
    "address": "{a}.address",
    "kind": "{a}._kind",
    "shape": "{a}.shape",
    "strides": "{a}.strides",
    "size": "{a}.size",
    "alignment": _ALIGNMENT.format(address="{a}.address"),
}
_TENSOR = {
    "": "True",
    "address": "{a}.data_ptr()",
    "kind": "{a}.dtype, {a}.get_device(), {a}.is_contiguous()",
    "shape": "tuple({a}.shape)",
    "strides": "{a}.stride()",
    "size": "{a}.numel()",
    "alignment": _ALIGNMENT.format(address="{a}.data_ptr()"),
}


def varying_facts(rules: Rules) -> tuple[str, ...]:
    """Return the names of the facts that can differ between calls of one kind."""
    return tuple(name for name in rules.facts if not name.endswith(".dtype"))


def matches_device(kind: Kind, device: Device) -> bool:
    """Whether calls of this kind go to `device`.

    It is false if a dry run began or ended between choosing `device` and reading the call.
    """
    return kind[-1] is device or (kind[-1] is None and device.ordinal is not None)


class Readers:
    """One kernel's readers. A reader that gets other argument types forwards to the right one."""

    def __init__(self, rules: Rules, *, launching: bool) -> None:
        """`launching` is as for `Call.of`."""
        self._rules, self._launching = rules, launching
        self._by_types: dict[tuple[type, ...], Reader] = {}
        self.read: Reader = self.by_type
        """The reader that was used last. Testing for its types is quicker than a lookup."""

    def by_type(self, stream: Any, args: tuple[Any, ...]) -> Reading:
        if (reader := self._by_types.get(types := tuple(map(type, args)))) is None:
            numpy = sys.modules.get("numpy")
            plain = (*_PLAIN, numpy.generic, numpy.ndarray) if numpy else _PLAIN
            if not all(issubclass(kind, plain) or _is_tensor(kind) for kind in types):
                return self._adopting(stream, args)
            reader = self._by_types[types] = self._generated(types)
        self.read = reader
        return reader(stream, args)

    def _adopting(self, stream: Any, args: tuple[Any, ...]) -> Reading:
        """Read a call whose arguments must be converted first."""
        adopted = adopt(args, stream)
        if (types := tuple(map(type, adopted.args))) not in self._by_types:
            self._by_types[types] = self._generated(types)
        if self._launching:
            adopted.order()
        return self._by_types[types](adopted.stream, adopted.args)

    def _generated(self, types: tuple[type, ...]) -> Reader:
        return _generate(self._rules, types, self.by_type, self._adopting, self._launching)


def _is_tensor(kind: type) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and kind in (torch.Tensor, torch.nn.Parameter)


def _generate(
    rules: Rules, types: tuple[type, ...], other: Reader, adopting: Reader, launching: bool
) -> Reader:
    """Generate the reader for `types`. It hands calls with different types to `other`."""
    names = [f"a{index}" for index in range(len(types))]
    arrays = {
        name: {what: text.format(a=name) for what, text in (_TENSOR if tensor else _ARRAY).items()}
        for name, kind in zip(names, types, strict=True)
        if (tensor := _is_tensor(kind)) or issubclass(kind, Array)
    }
    key, values = ["tag"], []
    for name, kind in zip(names, types, strict=True):
        if (array := arrays.get(name)) is None:
            values.append("0" if kind is type(None) else name)
            if hasattr(kind, "ndim"):
                key.append(f"{name}.ndim")
        elif rules.passes_extents:
            key += [array["kind"], f"len({name}.shape)"]
            values.append(f"({array['address']}, {array['shape']}, {array['strides']})")
        else:
            key.append(array["kind"])
            values.append(array["address"])
    # Arrays say which GPU they are on, and asking the driver would cost more than all of this.
    # Placeholders do not say, and only a call that launches nothing takes those on a real GPU.
    unplaced = "substitutes"
    if not launching and not any(map(_is_tensor, types)):
        unplaced += " or " + " and ".join(f"{name}.device is None" for name in arrays)
    key.append(f"current_device() if {unplaced} else None" if arrays else "current_device()")
    facts = []
    for argument, _, what in (name.partition(".") for name in varying_facts(rules)):
        name = names[index := rules.args.index(argument)]
        if name in arrays:
            facts.append(arrays[name][what])
        elif not what and types[index] in (bool, int, float, type(None)):
            facts.append(name)
        else:
            facts.append(f"fact({name}, {what!r})")
    prelude, default = "", "0"
    if tensor_name := next((n for n, t in zip(names, types, strict=True) if _is_tensor(t)), None):
        prelude = f"if (gpu := {tensor_name}.get_device()) < 0: return adopting(stream, args)"
        default = "torch_stream(gpu)"
    types_differ = " or ".join(f"type({name}) is not type_of_{name}" for name in names) or "False"
    source = f"""def read(stream, args):
        try: {_tuple(names)} = args
        except ValueError: return other(stream, args)
        if {types_differ}: return other(stream, args)
        {prelude}
        return (
            {_tuple(key)}, {_tuple(facts)}, {_tuple(values)},
            {default} if stream is None else stream_handle(stream),
        )"""
    scope: dict[str, Any] = {
        **{f"type_of_{name}": kind for name, kind in zip(names, types, strict=True)},
        "tag": object(),
        "other": other,
        "adopting": adopting,
        "current_device": current_device,
        "fact": fact,
        "stream_handle": stream_handle,
        "substitutes": substitutes,
        "torch_stream": torch_stream,
    }
    exec(source, scope)
    read: Reader = scope["read"]
    return read


def _tuple(items: list[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"
