"""Encodes Python values as JSON, which `rebuilding.py` turns back into values.

Anything but None, a boolean, a finite number or a string is an object with "text" and one key that
names its kind. The program's own functions and classes are only named here.
"""

import enum
import functools
import math
import struct
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITCallable

from kbundle.jits.triton.imports import import_path, is_importable, is_impure
from kbundle.jits.triton.naming import Uncapturable, kernel_name
from kbundle.jits.triton.reads import ABSENT, Reads
from kbundle.jits.triton.undescribed import has_undescribed_state
from kbundle.model.specializations import Constant, Encoded

_MAX_DEPTH = 32
_IMMUTABLE_TYPE = 1 << 8
"""The flag of the classes that C defines."""
_BRACKETS: dict[type, str] = {
    tuple: "({})",
    list: "[{}]",
    set: "{{{}}}",
    frozenset: "frozenset({{{}}})",
}
_TORCH_DTYPE_FACTS = ("itemsize", "is_floating_point", "is_complex")
_TORCH_LIMITS = ("bits", "dtype", "eps", "max", "min", "resolution", "smallest_normal", "tiny")


class Encoder:
    def __init__(self) -> None:
        self.reads = Reads()
        self.named: list[tuple[str, Any]] = []
        """The functions and classes that need a definition, in the order that they were met."""
        self.modules: dict[str, str] = {}
        """The file of each module of the program's whose attributes were read."""
        self.attribute_holders: list[Any] = []
        """The encoded values that can be given attributes which their description leaves out."""
        self.is_incomplete = False
        self._names: dict[int, str] = {}
        self._depth = 0

    def encode(self, value: Any) -> Encoded:
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float:
            return value if math.isfinite(value) else self._not_finite(value)
        if self._depth > _MAX_DEPTH:
            raise Uncapturable("a value that contains itself cannot be described")
        if hasattr(value, "__dict__") and not isinstance(value, type | ModuleType | FunctionType):
            self.attribute_holders.append(value)
        self._depth += 1
        try:
            return self._container(value) or self._code(value) or self._object(value)
        finally:
            self._depth -= 1

    def may_be_incomplete(self) -> bool:
        return self.is_incomplete or any(map(has_undescribed_state, self.attribute_holders))

    def _not_finite(self, value: float) -> Encoded:
        text = "-nan" if math.isnan(value) and math.copysign(1, value) < 0 else repr(value)
        self.is_incomplete |= struct.pack("d", float(text)) != struct.pack("d", value)
        return {"text": text, "float": text}

    def _container(self, value: Any) -> Encoded:
        kind = type(value)
        if kind is tl.constexpr:
            inner = self.encode(self.reads.attribute(value, "value"))
            return {"text": f"constexpr({_text(inner)})", "constexpr": inner}
        if kind in (list, set, dict):
            self.reads.contents(value)
        if kind is dict:
            pairs = [[self.encode(key), self.encode(item)] for key, item in value.items()]
            text = ", ".join(f"{_text(key)}: {_text(item)}" for key, item in pairs)
            return {"text": f"{{{text}}}", "dict": pairs}
        if _is_from(kind, "torch", "Size"):
            kind = tuple
        if kind in _BRACKETS:
            items = [self.encode(item) for item in value]
            if kind in (set, frozenset):
                items.sort(key=_text)
            return {"text": _BRACKETS[kind].format(_listed(items)), kind.__name__: items}
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return self._call(kind, value)
        if kind in (range, slice):
            return self._call(kind, (value.start, value.stop, value.step))
        return self._call(bytes, [tuple(value)]) if kind is bytes else None

    def _code(self, value: Any) -> Encoded:
        if isinstance(value, ModuleType):
            if not is_importable(value.__name__):
                raise Uncapturable(
                    f"the module {value.__name__} is used as a value, and only attributes that "
                    "are read by name can be described"
                )
            return {"text": value.__name__, "import": value.__name__}
        if not callable(value):
            return None
        if id(value) not in self._names and (path := import_path(value)):
            return {"text": path.replace(":", "."), "import": path}
        if isinstance(value, functools._lru_cache_wrapper):
            return self.encode(value.__wrapped__)
        if isinstance(value, JITCallable | FunctionType) or _is_python_class(value):
            name = self._name(value)
            return {"text": name, "defined": name}
        return None

    def _object(self, value: Any) -> Encoded:
        kind = type(value)
        if kind is tl.dtype:
            return {"text": f"tl.{value.codegen_name()}", "dtype": value.name}
        if _is_from(kind, "torch", "dtype"):
            facts = {name: getattr(value, name) for name in _TORCH_DTYPE_FACTS}
            return {"text": str(value), "torch": facts}
        if _is_from(kind, "torch", "finfo") or _is_from(kind, "torch", "iinfo"):
            return self._call(SimpleNamespace, [], dict(_limits(value)))
        if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.number | numpy.bool_):
            number = self.encode(value.item())
            return {"text": f"{value.dtype}({_text(number)})", "numpy": [str(value.dtype), number]}
        if isinstance(value, enum.Flag):
            return self._call(kind, [value.value])
        if hasattr(kind, "__members__"):  # An enum, of Python's or of a binding library's.
            return {
                "text": f"{kind.__name__}.{value.name}",
                "member": [self.encode(kind), value.name],
            }
        if kind in (staticmethod, classmethod):
            return self._call(kind, [value.__func__])
        if kind is property:
            return self._call(kind, [value.fget, value.fset])
        if kind is functools.cached_property:
            return self._call(kind, [value.func])
        if kind is functools.partial:
            return self._call(kind, [value.func, *value.args], self.reads.contents(value.keywords))
        if kind is SimpleNamespace:
            return self._call(kind, [], self.reads.contents(vars(value)))
        return self._instance(value)

    def _call(self, kind: type, args: Iterable[Any], keywords: Any = None) -> Encoded:
        items = [self.encode(item) for item in args]
        named = {name: self.encode(item) for name, item in (keywords or {}).items()}
        text = f"{kind.__name__}({_listed(items, named)})"
        return {"text": text, "call": [self.encode(kind), items, named]}

    def _instance(self, value: Any) -> Encoded:
        kind = type(value)
        if not _has_only_python_state(kind) or isinstance(value, tl.tensor):
            raise Uncapturable(f"a value of type {kernel_name(kind)} cannot be described")
        state = dict(self.reads.contents(getattr(value, "__dict__", {})))
        for base in kind.__mro__:
            for name, member in vars(base).items():
                if isinstance(member, functools.cached_property):
                    state.pop(name, None)
                elif isinstance(member, MemberDescriptorType):
                    state[name] = self.reads.attribute(value, name)
        fields = {name: self.encode(item) for name, item in state.items() if item is not ABSENT}
        if not fields and kind.__eq__ is object.__eq__:  # type: ignore[comparison-overlap]
            raise Uncapturable(f"nothing but its identity tells one {kind.__name__} from another")
        shown = kind.__name__, _listed([], fields)
        return {"text": "{}({})".format(*shown), "instance": [self.encode(kind), fields]}

    def _name(self, value: Any) -> str:
        """Return a definition's unique name. A second closure of one `def` is `name#2`."""
        if id(value) not in self._names:
            if not hasattr(value, "__qualname__"):
                raise Uncapturable("a bound method cannot be described")
            name = kernel_name(value)
            if is_impure(value.__module__ or ""):
                raise Uncapturable(f"{name} may answer differently in another process")
            count = sum(other.partition("#")[0] == name for other, _ in self.named)
            self._names[id(value)] = f"{name}#{count + 1}" if count else name
            self.named.append((self._names[id(value)], value))
        return self._names[id(value)]


def _is_from(kind: type, module: str, name: str) -> bool:
    return kind.__name__ == name and kind.__module__ == module


def _limits(info: Any) -> Iterator[tuple[str, Any]]:
    """Yield the attributes of a `torch.finfo` or `iinfo`. Some dtypes have only a few of them."""
    for name in _TORCH_LIMITS:
        with suppress(AttributeError, RuntimeError):
            yield name, getattr(info, name)


def _is_python_class(value: Any) -> bool:
    return isinstance(value, type) and not value.__flags__ & _IMMUTABLE_TYPE


def _has_only_python_state(kind: type) -> bool:
    plain = kind.__new__ is object.__new__ or hasattr(kind, "__triton_aggregate__")  # type: ignore[comparison-overlap]
    return plain and kind is not object and all(map(_is_python_class, kind.__mro__[:-1]))


def _text(encoded: Encoded) -> str:
    return str(Constant(encoded))


def _listed(items: list[Encoded], named: dict[str, Encoded] | None = None) -> str:
    pairs = (f"{name}={_text(item)}" for name, item in (named or {}).items())
    return ", ".join([*map(_text, items), *pairs])
