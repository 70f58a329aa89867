"""Describes a function as JSON: its text, its defaults, and each outer name that it reads.

Globals and closure variables are treated alike, since a worker gives each function its own scope.
"""

import copy
import dis
import inspect
import linecache
from itertools import pairwise
from types import FunctionType, ModuleType
from typing import Any

import triton.language as tl
from triton import knobs
from triton.runtime.jit import JITCallable, JITFunction

from kbundle.jits.triton.imports import IMPURE_BUILTINS, has_importable_code, is_importable
from kbundle.jits.triton.naming import GENERATED, Uncapturable, is_generated, module_name, module_of
from kbundle.jits.triton.reads import ABSENT
from kbundle.jits.triton.scanning import WHOLE, Attributes, names_read, nested_code, unbound_reads
from kbundle.jits.triton.undescribed import lines_of
from kbundle.jits.triton.values import Encoder
from kbundle.model.specializations import Encoded

Watched = dict[tuple[str, int], tuple[Any, dict[str, Any]]]
"""The form of `JITFunction.used_global_vals`."""


def define_function(function: Any, encoder: Encoder, watched: Watched) -> dict[str, Any]:
    reads, plain = encoder.reads, _plain(function)
    if isinstance(function, JITCallable):
        if function.fn is not plain or function.__globals__ is not plain.__globals__:
            raise Uncapturable("a decorator under Triton's own cannot be described")
        source = reads.attribute(function, "_src")
    if not isinstance(function, JITFunction):
        lines, is_current = lines_of(plain)
        lines = lines[reads.attribute(plain, "__code__").co_firstlineno - 1 :]
        if isinstance(function, JITCallable):
            is_current &= lines[: len(function.raw_src)] == function.raw_src
        else:
            source = _source(plain, lines)
        encoder.is_incomplete |= not is_current
    if isinstance(function, JITFunction):
        names = _read_by_triton(source, plain)
        definition = {
            "kind": "gluon" if function.is_gluon() else "jit",
            "noinline": bool(reads.attribute(function, "noinline")),
            "debug": bool(reads.attribute(function, "debug")),
        }
    else:
        names, definition = _read_by_python(plain), _python_kind(function, encoder)
    scope = {}
    for name in sorted(names):
        if (value := _look_up(name, plain, encoder, watched)) is not ABSENT:
            attributes = names_read(source).get(name, {WHOLE: {}})
            scope[name] = _encode_read(name, value, attributes, encoder)
    return definition | {
        "module": module_of(function),
        "name": function.__qualname__,
        "source": source,
        "scope": scope,
        "defaults": [
            encoder.encode(value) for value in reads.attribute(plain, "__defaults__") or ()
        ],
        "keywords": {k: encoder.encode(v) for k, v in (plain.__kwdefaults__ or {}).items()},
    }


def function_place(function: Any) -> tuple[str, int]:
    """Return a function's file, and the line of its `def`."""
    if is_generated(function):
        return f"/<{GENERATED}>", 1  # Absolute, so that no folder is put before it.
    code = _plain(function).__code__
    if isinstance(function, JITCallable):
        return code.co_filename, function.starting_line_number + _def_index(function.raw_src)
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    return code.co_filename, code.co_firstlineno + _def_index(lines) * (code.co_name[0] != "<")


def _plain(function: Any) -> FunctionType:
    """Return the function that holds the program's code, under Triton's decorator."""
    if isinstance(function, JITCallable):
        function = inspect.unwrap(function.fn)
    elif _builtin_decorator(function):
        function = function.__wrapped__
    plain: FunctionType = function
    return plain


def _builtin_decorator(function: FunctionType) -> Any:
    """Return Triton's or Gluon's `builtin` decorator if that made `function`, or else None."""
    if function.__code__.co_qualname != "builtin.<locals>.wrapper":
        return None
    scope = function.__globals__
    return scope["builtin"] if is_importable(scope["__name__"]) else None


def _python_kind(function: Any, encoder: Encoder) -> dict[str, Any]:
    if isinstance(function, JITCallable):
        return {"kind": "constexpr"}
    if decorator := _builtin_decorator(function):
        return {"kind": "builtin", "decorator": encoder.encode(decorator)}
    marks = {k: encoder.encode(v) for k, v in vars(function).items() if k != "__wrapped__"}
    return {"kind": "python", "attributes": marks}


def _source(function: FunctionType, lines: list[str]) -> str:
    """Return a function's text without decorators. `lines` must start at its first decorator."""
    code, start = function.__code__, _def_index(lines)
    if not lines or not lines[start].lstrip().startswith(f"def {code.co_name}"):
        raise Uncapturable("only a function that has a `def` in a file can be described")
    return "".join(inspect.getblock(lines[start:]))


def _def_index(lines: list[str]) -> int:
    return next((i for i, line in enumerate(lines) if line.lstrip().startswith("def ")), 0)


def _read_by_triton(source: str, function: FunctionType) -> set[str]:
    code, names = function.__code__, names_read(source).keys()
    local = {name for c in nested_code(code) for name in (*c.co_varnames, *c.co_cellvars)}
    outer = names - local
    shadowed = names & local & function.__globals__.keys()
    allowed = {name for name in shadowed if _is_allowed(function.__globals__[name])}
    # A default may read any global. Parsing is slow, so it waits until a name is in doubt.
    if allowed or (shadowed and (function.__defaults__ or function.__kwdefaults__)):
        in_signature, unbound = unbound_reads(source)
        outer |= (shadowed & in_signature) | (allowed & unbound)
    return outer


def _is_allowed(value: Any) -> bool:
    """Whether Triton would let a kernel's body read a global that has this value."""
    return (
        value is None
        or isinstance(value, ModuleType | JITCallable | tl.constexpr | tl.dtype)
        or any(hasattr(value, mark) for mark in ("__triton_builtin__", "_fields"))
        or str(getattr(value, "__module__", "")).startswith("triton.")
        or knobs.compilation.allow_non_constexpr_globals
    )


def _read_by_python(function: FunctionType) -> set[str]:
    free = function.__code__.co_freevars
    names = set(free)
    for code in nested_code(function.__code__):
        steps = list(dis.get_instructions(code))
        for before, step in pairwise(steps):
            action, name = step.opname, step.argval
            if action in ("LOAD_GLOBAL", "LOAD_NAME"):
                names.add(name)
            elif action == "STORE_GLOBAL" or (action == "STORE_DEREF" and name in free):
                raise Uncapturable(f"it assigns to the outer variable {name}")
            elif action == "IMPORT_NAME" and not _imports_importable(name, before.argval):
                raise Uncapturable(f"it imports {name or '.'}, which a compile worker may lack")
    if refused := names & {"__class__", *IMPURE_BUILTINS - function.__globals__.keys()}:
        raise Uncapturable(f"it calls {min(refused).replace('__class__', 'super')}()")
    return names


def _imports_importable(module: str, members: tuple[str, ...] | None) -> bool:
    return all(map(is_importable, [module, *(f"{module}.{name}" for name in members or ())]))


def _look_up(name: str, function: FunctionType, encoder: Encoder, watched: Watched) -> Any:
    code, scope = function.__code__, function.__globals__
    if name in code.co_freevars:
        cell = (function.__closure__ or ())[code.co_freevars.index(name)]
        try:
            return encoder.reads.attribute(cell, "cell_contents")
        except ValueError:
            raise Uncapturable(f"its variable {name} has no value yet") from None
    value = encoder.reads.item(scope, name)
    constant = isinstance(value, tl.constexpr | tl.dtype | int | float | str | tuple)
    # Triton watches no default, and would take a NaN for a change.
    if constant and name in code.co_names and value == value:
        watched[name, id(scope)] = copy.copy(value), scope
    return value


def _encode_read(name: str, value: Any, attributes: Attributes, encoder: Encoder) -> Encoded:
    if isinstance(value, ModuleType) and attributes.keys() - {WHOLE}:
        return _encode_module(name, value, attributes, encoder)
    try:
        return encoder.encode(value)
    except Uncapturable as error:
        raise Uncapturable(f"it reads {name}, and {error}") from None


def _encode_module(path: str, module: ModuleType, read: Attributes, encoder: Encoder) -> Encoded:
    """Encode the attributes that are read of a module.

    For a module that a worker can import, only those that importing may not give are encoded.
    """
    name = module_name(module.__name__, vars(module))
    importable = is_importable(module.__name__)
    if WHOLE in read:
        _encode_read(path, module, {}, encoder)
    members = {}
    for attribute, further in read.items():
        value = encoder.reads.attribute(module, attribute) if attribute else ABSENT
        if value is not ABSENT and not (importable and _is_original(attribute, value)):
            members[attribute] = _encode_read(f"{path}.{attribute}", value, further, encoder)
    if not importable:
        if file := vars(module).get("__file__"):
            encoder.modules[name] = file
        return {"text": name, "module": members}
    return {"text": name, "import": name} | ({"with": members} if members else {})


def _is_original(name: str, value: Any) -> bool:
    """Whether importing a module is enough to give it this attribute.

    It is not for a submodule, which may need its own import, or for a function that the program has
    patched in.
    """
    if isinstance(value, FunctionType | JITCallable):
        return value.__name__ == name and has_importable_code(value)
    return not isinstance(value, ModuleType)
