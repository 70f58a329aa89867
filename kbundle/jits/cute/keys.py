"""A key for a `cute.compile` that is taken before tracing, and covers all that tracing reads.

That cannot be known of just any Python. So there is a key only where all the code is that of
libraries whose adapters vouch that their kernels read nothing but their arguments, their modules'
globals and their own variables.
"""

import enum
import functools
import hashlib
import inspect
import platform
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

import cutlass
from cutlass.cute import runtime
from cutlass.cutlass_dsl import CuTeDSL

from kbundle.jits.cute.describing import cuda_version, is_passed
from kbundle.jits.traced import variables
from kbundle.model.encoding import digest

BASELINE_CPU = "x86-64" if platform.machine() == "x86_64" else "generic"
_BENEATH = frozenset(
    {"cuda", "cutlass", "kbundle", "numpy", "torch", "triton", "tvm_ffi", "typing_extensions"}
)
"""Packages whose functions and classes a name is enough for."""
_SCALARS = (type(None), bool, int, float, str, bytes)
_BY_NAME = ("torch.dtype", "torch.device")

_vouched: dict[str, tuple[str, ...]] = {}
_prefixes = {"CUTE_DSL_"}


class Unvouched(Exception):
    def __init__(self, name: str) -> None:
        super().__init__(f"it can reach {name}, which no key that is taken before tracing covers")


def vouch(package: str, *, traces: Sequence[str] = (), prefixes: Sequence[str] = ()) -> None:
    """`traces` names other packages whose code its kernels run, and `prefixes` its variables."""
    _vouched[package] = (package, *traces)
    _prefixes.update(prefixes)


def of_call(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], options: str
) -> str | None:
    """None for a function of no such library. Raises Unvouched."""
    packages = _vouched.get(_package_of(function.__globals__["__name__"], [*_vouched]) or "")
    if not (packages and _vouched.keys() >= {*packages}):
        return None
    walk, parameters = _Walk(packages), inspect.signature(function).parameters.values()
    passed = {n for n, pair in enumerate(zip(parameters, args, strict=False)) if is_passed(*pair)}
    given = [_kind(value) if n in passed else walk.value(value) for n, value in enumerate(args)]
    call = [walk.value(function), given, walk.value(dict(kwargs)), options]
    arch, sources = CuTeDSL._get_dsl().envar.arch, [*map(_source, packages)]
    return digest([call, walk.scopes(), arch, variables(*_prefixes), _tools(), sources])


class _Walk:
    """Spells objects out, and collects the modules of the libraries that they lead to."""

    def __init__(self, packages: Sequence[str]) -> None:
        self._packages = packages
        self._numbers: dict[int, tuple[int, object]] = {}
        self._modules: dict[str, None] = {}
        self._classes: dict[type, None] = {}

    def value(self, value: Any) -> Any:
        """All of it. Raises Unvouched."""
        if isinstance(value, enum.Enum):
            return [self._name(type(value)), value.name]
        if type(value) in _SCALARS or f"{_module(type(value))}.{type(value).__name__}" in _BY_NAME:
            return repr(value)
        if isinstance(value, type | ModuleType):
            return self._name(value)
        if isinstance(value, tuple | list):
            return [self._name(type(value)), *map(self.value, value)]
        if isinstance(value, dict):
            return [self._name(type(value)), *map(self.value, value.items())]
        if isinstance(value, set | frozenset):
            return sorted(map(str, map(self.value, value)))
        # Two sizes are one to the compiler if they are the same object.
        if id(value) in self._numbers:
            return self._numbers[id(value)][0]
        self._numbers[id(value)] = len(self._numbers), value
        return self._object(value)

    def scopes(self) -> dict[str, str]:
        """A digest of the globals of each module, and of the attributes of each class."""
        found: dict[str, str] = {}
        done: set[object] = set()
        while waiting := [each for each in (*self._modules, *self._classes) if each not in done]:
            for each in waiting:
                done.add(each)
                owner = sys.modules[each] if isinstance(each, str) else each
                found[self._name(owner)] = digest(self._scope(owner))
        return found

    def _object(self, value: Any) -> Any:
        if isinstance(value, runtime._Tensor):
            return self.value([value.__cache_key__, value._use_32bit_stride])
        if isinstance(value, FunctionType):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            is_ours = _package_of(value.__globals__["__name__"], self._packages)
            return [self._name(value), self.value([cells, value.__defaults__] if is_ours else None)]
        if isinstance(value, MethodType):
            return self.value([value.__func__, value.__self__])
        if isinstance(value, functools.partial):
            return self.value([value.func, value.args, value.keywords])
        if inspect.isbuiltin(value) and isinstance(value.__self__, ModuleType):
            return [self._name(value.__self__), value.__name__]
        if type(value).__name__ == "CUstream":
            return "stream"
        is_ours = _package_of(_module(type(value)), ["cutlass", *self._packages])
        if not (is_ours and hasattr(value, "__dict__")):
            raise Unvouched(f"a {type(value).__name__}")
        return [self._name(type(value)), self.value(dict(sorted(vars(value).items())))]

    def _scope(self, owner: Any) -> dict[str, Any]:
        """Less what changes as a program runs: caches, and which submodules are imported."""
        is_package = hasattr(owner, "__path__")
        return {
            name: self._global(value)
            for name, value in [*vars(owner).items()]
            if "cache" not in name.lower() and (callable(value) or not name.startswith("__"))
            if not (is_package and isinstance(value, ModuleType))
        }

    def _global(self, value: Any) -> Any:
        value = (
            getattr(value, "__func__", value)
            if type(value) in (staticmethod, classmethod)
            else value
        )
        if isinstance(value, FunctionType | type | ModuleType):
            return self._name(value)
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
            module, name = _module(definition), definition.__qualname__
        top = module.partition(".")[0]
        if _package_of(module, self._packages):
            self._modules[module] = None
            if isinstance(definition, type):
                self._classes.update(dict.fromkeys(filter(self._is_ours, definition.__mro__)))
        elif not (top in _BENEATH or top in sys.stdlib_module_names or _is_generated(module)):
            raise Unvouched(f"{module}.{name}".rstrip("."))
        return f"{module}:{name}"

    def _is_ours(self, kind: type) -> bool:
        return bool(_package_of(_module(kind), self._packages))


def _is_generated(module: str) -> bool:
    """As the methods of a named tuple are."""
    return module.startswith("namedtuple_") or not module


def _kind(number: Any) -> str:
    is_wide = type(number) is int and number.bit_length() > 31
    return f"{type(number).__name__}{'64' * is_wide}"


def _module(kind: type) -> str:
    return str(kind.__module__)


def _package_of(module: str, packages: Sequence[str]) -> str | None:
    return next((each for each in packages if f"{module}.".startswith(f"{each}.")), None)


@functools.cache
def _source(package: str) -> str:
    spec = find_spec(package)
    assert spec is not None
    folder, whole = Path(spec.origin or "").parent, hashlib.sha256()
    for path in sorted(folder.rglob("*.py")):
        whole.update(
            f"{path.relative_to(folder)}:{len(data := path.read_bytes())}:".encode() + data
        )
    return whole.hexdigest()


@functools.cache
def _tools() -> list[Any]:
    import tvm_ffi

    own = CuTeDSL._get_dsl().get_version().hexdigest(), cutlass.__version__, cuda_version()
    return [*own, tvm_ffi.__version__, sys.version_info[:2], platform.machine()]
