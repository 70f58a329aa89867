"""Spells out all that a library's tracing can read: its arguments, and the scopes they reach."""

import dataclasses
import enum
import functools
import inspect
import pkgutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any, get_origin

from cutlass.cute import runtime

from kbundle.model.encoding import digest

_BENEATH = frozenset(
    {"cuda", "cutlass", "kbundle", "numpy", "torch", "triton", "tvm_ffi", "typing_extensions"}
)
"""Packages whose functions and classes a name is enough for."""
_SCALARS = (type(None), bool, int, float, str, bytes)
_BY_NAME = ("torch.dtype", "torch.device")
_MACHINERY = ("_abc_data", "_tuplegetter", "getset_descriptor", "Signature")
"""The types of what Python itself puts on a class or a function."""
_OF_DATACLASSES = ("__init__", "__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__")


class Unvouched(Exception):
    def __init__(self, name: str) -> None:
        super().__init__(f"it can reach {name}, which no key that is taken before tracing covers")


def package_of(module: object, packages: Sequence[str]) -> str | None:
    return next((each for each in packages if f"{module}.".startswith(f"{each}.")), None)


class Walk:
    """What a module defines follows from the library's files. All that is made later is spelled."""

    def __init__(self, packages: Sequence[str]) -> None:
        self._packages = packages
        self._numbers: dict[int, tuple[int, object]] = {}
        self._owners: dict[ModuleType | type, None] = {}

    def value(self, value: Any) -> Any:
        """All of it. Raises Unvouched."""
        kind = type(value)
        if isinstance(value, enum.Enum):
            return [self.value(kind), value.name]
        if (
            kind in _SCALARS
            or f"{kind.__module__}.{kind.__name__}" in _BY_NAME
            or get_origin(value)
        ):
            return repr(value)
        if isinstance(value, ModuleType) or (isinstance(value, type) and self._is_fixed(value)):
            return self._name(value)
        if isinstance(value, tuple | list | dict):
            items = value.items() if isinstance(value, dict) else value
            return [self.value(kind), *map(self.value, items)]
        if isinstance(value, set | frozenset):
            return sorted(map(str, map(self.value, value)))
        # Two sizes are one to the compiler if they are the same object.
        if id(value) in self._numbers:
            return self._numbers[id(value)][0]
        self._numbers[id(value)] = len(self._numbers), value
        return self._object(value)

    def scopes(self) -> list[str]:
        """A digest of the globals of each module, and of the attributes of each class."""
        found: dict[object, str] = {}
        while waiting := [owner for owner in self._owners if owner not in found]:
            found |= {owner: digest([self._name(owner), self._scope(owner)]) for owner in waiting}
        return sorted(found.values())

    def _object(self, value: Any) -> Any:
        if isinstance(value, runtime._Tensor):
            return self.value([value.__cache_key__, value._use_32bit_stride])
        if isinstance(value, FunctionType):
            return [self._name(value), self.value(self._made_function(value))]
        if isinstance(value, type):
            return [self._name(value), self.value(self._made_class(value))]
        if isinstance(value, MethodType):
            return self.value([value.__func__, value.__self__])
        if isinstance(value, staticmethod | classmethod | property):
            return self.value(value.fget if isinstance(value, property) else value.__func__)
        if isinstance(value, functools.partial):
            return self.value([value.func, value.args, value.keywords])
        if inspect.isbuiltin(value) and isinstance(value.__self__, ModuleType):
            return [self._name(value.__self__), value.__name__]
        if type(value).__name__ == "CUstream":
            return "stream"
        is_known = package_of(type(value).__module__, ["cutlass", *self._packages])
        if not (is_known and hasattr(value, "__dict__")):
            raise Unvouched(f"a {type(value).__name__}")
        return self.value([type(value), dict(sorted(vars(value).items()))])

    def _made_function(self, function: FunctionType) -> list[Any]:
        """The attributes that are left out are CuTe's own, and its notes of having traced it."""
        scope, code = function.__globals__, function.__code__
        attributes = {
            name: value
            for name, value in vars(function).items()
            if (name[0] != "_" or name[:2] == "__") and type(value).__name__ not in _MACHINERY
            if name != "set_name_prefix"
        }
        if not package_of(module := scope.get("__name__"), self._packages):
            is_wrapper = "__wrapped__" in attributes and package_of(module, ["cutlass"])
            if not (is_wrapper or _is_importable(function)):
                raise Unvouched(function.__qualname__)
            return [attributes]
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        parts = [cells, function.__defaults__, function.__kwdefaults__, attributes]
        if getattr(sys.modules.get(str(module)), "__dict__", None) is not scope:
            own = {name: value for name, value in scope.items() if not name.startswith("__")}
            return [*parts, code.co_code, code.co_consts, code.co_names, code.co_varnames, own]
        # One function may define several of a name.
        place = [*code.co_positions()] if code.co_name == "<lambda>" else code.co_firstlineno
        return [*parts, place] if "<" in function.__qualname__ else parts

    def _made_class(self, kind: type) -> list[Any]:
        def is_own(name: str, value: Any) -> bool:
            function = getattr(value, "__func__", value)
            if isinstance(function, FunctionType):
                self._name(function)
                is_generated = dataclasses.is_dataclass(kind) and name in _OF_DATACLASSES
                module = inspect.unwrap(function).__globals__.get("__name__")
                return bool(package_of(module, self._packages)) and not is_generated
            return not name.startswith("__") and type(value).__name__ not in _MACHINERY

        annotations = repr(vars(kind).get("__annotations__"))
        return [kind.__bases__, annotations, [item for item in vars(kind).items() if is_own(*item)]]

    def _is_fixed(self, kind: type) -> bool:
        """A library may put a class that it has made into a module, under a name of its making."""
        if not package_of(kind.__module__, self._packages):
            return True
        return _is_importable(kind) and kind.__name__ in _text(kind.__module__)

    def _scope(self, owner: Any) -> dict[str, Any]:
        """Less what changes as a program runs: caches, made classes and imported submodules."""
        is_package = hasattr(owner, "__path__")
        return {
            name: self._global(value)
            for name, value in [*vars(owner).items()]
            if "cache" not in name.lower() and (callable(value) or not name.startswith("__"))
            if not (is_package and isinstance(value, ModuleType))
            if not (isinstance(value, type) and name == value.__name__) or self._is_fixed(value)
        }

    def _global(self, value: Any) -> Any:
        if isinstance(value, FunctionType | type | ModuleType):
            return self._name(value)
        if isinstance(value, functools.partial):
            return self._global([value.func, value.args, value.keywords])
        if isinstance(value, staticmethod | classmethod | functools._lru_cache_wrapper):
            return self._global(value.__wrapped__)
        if isinstance(value, tuple | list | dict):
            return [*map(self._global, value.items() if isinstance(value, dict) else value)]
        is_plain = type(value) in _SCALARS or isinstance(value, enum.Enum | frozenset)
        return self.value(value) if is_plain else self._name(type(value))

    def _name(self, definition: Any) -> str:
        """Raises Unvouched for code of the program's."""
        if isinstance(definition, ModuleType):
            module, name = definition.__name__, ""
        elif isinstance(definition, FunctionType):
            if inner := vars(definition).get("__wrapped__"):
                self._global(inner)
            module, name = definition.__globals__.get("__name__", ""), definition.__qualname__
        else:
            module, name = definition.__module__, definition.__qualname__
        if package_of(module, self._packages):
            bases = definition.__mro__ if isinstance(definition, type) else ()
            own = [base for base in bases if package_of(base.__module__, self._packages)]
            self._owners |= dict.fromkeys(filter(None, [sys.modules.get(module), *own]))
        elif not _is_beneath(module.partition(".")[0]):
            raise Unvouched(f"{module}.{name}".rstrip("."))
        return f"{module}:{name}"


def _is_beneath(package: str) -> bool:
    """The methods of a named tuple have a module of their own."""
    is_standard = package in sys.stdlib_module_names or package.startswith("namedtuple_")
    return package in _BENEATH or is_standard


@functools.cache
def _text(module: str) -> str:
    return inspect.getsource(sys.modules[module])


def _is_importable(definition: Any) -> bool:
    with suppress(ValueError, ImportError, AttributeError):
        name = f"{definition.__module__}:{definition.__qualname__}"
        return pkgutil.resolve_name(name) is definition
    return False
