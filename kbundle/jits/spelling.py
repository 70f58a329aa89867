"""Spells a Python value as text that is the same in every process, so that two can be compared."""

import enum
import functools
import numbers
import re
import sys
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, get_origin

from kbundle.hooks.patching import patches

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_KNOWN_BY_NAME = {
    *sys.stdlib_module_names,
    "cuda",
    "kbundle",
    "numpy",
    "torch",
    "triton",
    "tvm_ffi",
}
_KNOWN_BY_NAME |= {"ml_dtypes", "nanobind", "packaging", "tqdm", "tvm", "typing_extensions", "z3"}
"""The packages whose functions and classes are known by their names alone."""
_GENERATED = "namedtuple_", "_cython_"
"""Prefixes of the module names that a named tuple's methods and Cython's types report."""
_BY_REPR = frozenset({"dtype", "device", "Pattern", "range"})
_EMPTY = CellType()
_NOTE = re.compile("_(?!_|cute_dsl_name_options)|__pyir|__signature__|__wrapped__|set_name_prefix")
"""Matches attributes that decorators and CuTe DSL's tracer leave on a function, and that do not
affect the generated code."""


class Unspellable(Exception):
    """A value refers to something, such as the user's code, whose behaviour no text can capture."""

    place = ""
    """The global or the argument that has the value."""

    def __str__(self) -> str:
        return f"{self.place or 'an argument'} leads to {self.args[0]}, which no shortcut covers"


class Speller:
    """Spells the values of some packages. Most of what their source defines is spelled by name."""

    def __init__(self, packages: Iterable[str]) -> None:
        self.prefixes = tuple(f"{package}." for package in packages)
        self.met: dict[int, tuple[str, object]] = {}
        """By identity, each function, class and object that has been spelled."""

    def spell(self, value: Any) -> str:
        """Return the text for a value. Raises Unspellable."""
        if (kind := type(value)) in SCALARS:
            return repr(value)
        if known := self.met.get(id(value)):
            return known[0]
        if kind is FunctionType:
            return self.once(value, self._function)
        if issubclass(kind, type):
            return self.once(value, self._class)
        if issubclass(kind, ModuleType):
            return self._name(value.__name__, "")
        if issubclass(kind, enum.Enum):
            return f"{self.spell(kind)}.{value.name}"
        if issubclass(kind, (tuple, list, dict, set, frozenset)):
            items = map(self.spell, value.items() if isinstance(value, dict) else value)
            inner = ", ".join(sorted(items) if isinstance(value, set | frozenset) else items)
            return f"({inner})" if kind is tuple else f"{self.spell(kind)}({inner})"
        if kind in (staticmethod, classmethod, functools._lru_cache_wrapper):
            return self.spell(value.__wrapped__)
        if issubclass(kind, property):
            return f"property({self.spell(value.fget)}, {self.spell(value.fset)})"
        if kind is MethodType:
            return self.spell((value.__func__, value.__self__))
        if kind is functools.partial:
            return self.spell((value.func, value.args, value.keywords))
        if kind is BuiltinFunctionType or kind.__name__ == "nb_func":
            return f"{value.__module__}.{value.__qualname__}"
        if kind.__name__ in _BY_REPR or issubclass(kind, numbers.Number) or get_origin(value):
            return repr(value)
        return self.instance(value)

    def instance(self, value: Any) -> str:
        """Spell an object of a type that `spell` does not know."""
        raise NotImplementedError

    def attributes(self, value: Any) -> str:
        return self.spell((type(value), *sorted(vars(value).items())))

    def owns(self, module: object) -> bool:
        return f"{module}.".startswith(self.prefixes)

    def once(self, value: Any, spell: Callable[[Any], str]) -> str:
        """Spell a value and remember the text. Its references to itself are spelled as `...`."""
        self.met[id(value)] = "...", value
        try:
            text = spell(value)
        finally:
            del self.met[id(value)]
        self.met[id(value)] = text, value
        return text

    def _function(self, function: FunctionType) -> str:
        attributes, scope = vars(function), function.__globals__
        if not self.owns(module := scope.get("__name__")):
            if (stock := _before_patches(function)) is not function:
                return self.spell(stock)
            name = self._name(module, function.__code__.co_qualname)
            return name + self.spell(attributes.get("__wrapped__", ""))
        # CuTe DSL replaces a function's code when it first traces it.
        code = attributes.get("_original_code", function.__code__)
        parts = [cell.cell_contents for cell in function.__closure__ or () if cell != _EMPTY]
        parts += (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        parts += [item for item in attributes.items() if not _NOTE.match(item[0])]
        if code.co_filename != scope.get("__file__") or code.co_name == "<lambda>":
            constants = [each for each in code.co_consts if type(each) is not type(code)]
            parts += code.co_code, constants, code.co_names
        inner = ", ".join(map(self.spell, parts)) if parts else ""
        return f"{module}.{code.co_qualname}:{code.co_firstlineno}({inner})"

    def _class(self, kind: type) -> str:
        """Spell a class by name.

        One defined in a function is not unique, so its members are added.
        """
        name = self._name(kind.__module__, kind.__qualname__)
        home = getattr(sys.modules.get(kind.__module__), "__dict__", {})
        is_found = "<locals>" not in name and kind.__qualname__.partition(".")[0] in home
        if is_found or not self.owns(kind.__module__):
            return name
        members = [(n, v) for n, v in vars(kind).items() if n[:2] != "__" or is_special(n, v)]
        return name + self.spell((kind.__bases__, repr(vars(kind).get("__annotations__")), members))

    def _name(self, module: object, name: str) -> str:
        package, whole = str(module).partition(".")[0], f"{module}.{name}".rstrip(".")
        if not (package in _KNOWN_BY_NAME or self.owns(module) or package.startswith(_GENERATED)):
            raise Unspellable(whole)
        return whole


def is_special(name: str, value: object) -> bool:
    """Whether a member is a method such as `__add__`. Other dunder names are mere bookkeeping."""
    return name.startswith("__") and type(value) in (FunctionType, staticmethod, classmethod)


def _before_patches(function: FunctionType) -> object:
    """Return the function that one of kbundle's patches replaced, or else `function` itself.

    kbundle's patches differ between a dry run and production, and change no kernel.
    """
    for made in patches:
        now = vars(made.owner).get(made.attribute)
        if getattr(now, "__func__", now) is function:
            chain = [p for p in patches if p.owner is made.owner and p.attribute == made.attribute]
            if chain[-1].by == function.__globals__.get("__name__"):
                return chain[0].before
    return function
