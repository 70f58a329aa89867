"""Remembers what a kind of call resolved to, so that the next one only packs and launches.

A fingerprint holds everything that resolution and the type checks read of a call. The function
that takes it is generated for each tuple of argument types: a loop over the arguments would cost
more than the launch. Only positions go into that code, never text from a recipe.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from kbundle.model.expressions import MAX_ALIGNMENT
from kbundle.model.rules import Rules
from kbundle.runtime.arrays import Array
from kbundle.runtime.device import Device
from kbundle.runtime.dry import current_device, dry_runs
from kbundle.runtime.foreign import adopt, stream_handle, torch_stream

Reader = Callable[..., tuple[Any, tuple[Any, ...], int]]
"""From the stream and the arguments to the fingerprint, the values to pack and a stream handle."""

_T = TypeVar("_T")
_CAPACITY = 4096
# By type and not by module: extension types that name no module claim to be from `builtins`.
_PLAIN = (int, float, type(None), bytes, bytearray, memoryview)
_all: dict[int, "weakref.ref[Memo[Any]]"] = {}
_epoch = [object()]


class Memo(Generic[_T]):
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self.readers: dict[tuple[type, ...], Reader] = {}
        self.entries: dict[Any, _T] = {}
        key, registry = id(self), _all
        registry[key] = weakref.ref(self, lambda _: registry.pop(key, None))

    def reader(self, args: tuple[Any, ...]) -> Reader:
        types = tuple(map(type, args))
        if types not in self.readers:
            self.readers[types] = _reader(self._rules, types)
        return self.readers[types]

    def fingerprint(self, args: tuple[Any, ...], stream: Any, device: Device) -> Any:
        """The key of a call that went to `device`. None if a dry run has since opened or closed."""
        key = self.reader(args)(stream, *args)[0]
        return (
            key if key[-1] is device or (key[-1] is None and device.ordinal is not None) else None
        )

    def remember(self, key: Any, entry: _T, since: object) -> None:
        """Keep `entry`, unless everything was forgotten after `epoch()` gave `since`."""
        if len(self.entries) >= _CAPACITY:
            self.entries.clear()
        try:
            self.entries[key] = entry
        except TypeError:
            return
        if since is not epoch():
            self.entries.pop(key, None)


def epoch() -> object:
    return _epoch[0]


def forget_everything() -> None:
    """Empty every memo in the process: one may hold a plan from another library, its fallback."""
    _epoch[0] = object()
    for reference in list(_all.values()):
        if memo := reference():
            memo.entries.clear()


def _reader(rules: Rules, types: tuple[type, ...]) -> Reader:
    by_types: dict[tuple[type, ...], Reader] = {}

    def adopting(stream: Any, *args: Any) -> tuple[Any, tuple[Any, ...], int]:
        adopted = adopt(args, stream)
        kinds = tuple(map(type, adopted.args))
        if kinds not in by_types:
            by_types[kinds] = _generate(rules, kinds, adopting)
        adopted.order()
        return by_types[kinds](adopted.stream, *adopted.args)

    numpy = sys.modules.get("numpy")
    plain = (Array, *_PLAIN, *((numpy.generic, numpy.ndarray) if numpy else ()))
    direct = all(issubclass(kind, plain) or _is_tensor(kind) for kind in types)
    return _generate(rules, types, adopting) if direct else adopting


def _is_tensor(kind: type) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and kind in (torch.Tensor, torch.nn.Parameter)


def _generate(rules: Rules, types: tuple[type, ...], adopting: Reader) -> Reader:
    names = [f"a{index}" for index in range(len(types))]
    key, values, tensors = ["tag"], [], []
    for index, (name, kind) in enumerate(zip(names, types, strict=True)):
        argument = rules.args[index] if index < len(rules.args) else None
        reads = {fact.partition(".")[2] for fact in rules.facts if fact.split(".")[0] == argument}
        if issubclass(kind, Array):
            values.append(f"{name}.address")
            key.append(f"{name}._kind")
            extents = f"{name}.shape, {name}.strides"
        elif _is_tensor(kind):
            tensors.append(name)
            values.append(f"{name}.data_ptr()")
            key.append(f"{name}.dtype, {name}.get_device(), {name}.is_contiguous()")
            extents = f"{name}.shape, {name}.stride()"
        else:
            values.append("0" if kind is type(None) else name)
            key += [name] * ("" in reads)
            key += [f"int({values[-1]}) % {MAX_ALIGNMENT}"] * ("alignment" in reads)
            continue
        key += [extents] * (rules.passes_extents or bool(reads & {"shape", "strides", "size"}))
        key += [f"{values[-1]} % {MAX_ALIGNMENT}"] * ("alignment" in reads)
    located = tensors or any(issubclass(kind, Array) for kind in types)
    key.append("current_device() if dry_runs else None" if located else "current_device()")
    arguments = ", ".join(["stream", *names])
    default = f"torch_stream({tensors[0]}.get_device())" if tensors else "0"
    source = f"""def read({arguments}):
        {f"if dry_runs: return adopting({arguments})" if tensors else ""}
        return (
            ({", ".join(key)},),
            ({"".join(value + ", " for value in values)}),
            {default} if stream is None else stream_handle(stream),
        )"""
    scope: dict[str, Any] = {
        "tag": object(),
        "adopting": adopting,
        "current_device": current_device,
        "dry_runs": dry_runs,
        "stream_handle": stream_handle,
        "torch_stream": torch_stream,
    }
    exec(source, scope)
    read: Reader = scope["read"]
    return read
