"""Describes a class as JSON: its bases, and the members that were not generated for it."""

import dataclasses
import enum
import inspect
import sys
import typing
from abc import ABCMeta
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from triton.runtime.jit import JITCallable

from kbundle.jits.triton.imports import has_importable_code
from kbundle.jits.triton.naming import Uncapturable, module_of
from kbundle.jits.triton.values import Encoder

_DATACLASS_FLAGS = ("init", "repr", "eq", "order", "unsafe_hash", "frozen")
_NAMED_TUPLE_PARTS = ("_fields", "_field_defaults", "_make", "_replace", "_asdict")


def define_class(kind: Any, encoder: Encoder) -> dict[str, Any]:
    if type(kind) not in (type, ABCMeta, enum.EnumType):
        raise Uncapturable(f"its metaclass {type(kind).__name__} cannot be described")
    encode, own = encoder.encode, encoder.reads.contents(vars(kind))
    bases = [base for base in kind.__bases__ if base not in (object, typing.Generic)]
    members = {name: value for name, value in own.items() if _is_written(name, value)}
    definition: dict[str, Any] = {"kind": "class"}
    if "__triton_aggregate__" in own:
        bases, members = [], _aggregate_members(kind)
        fields = [[name, encode(hint)] for name, hint in _aggregate_fields(kind).items()]
        definition = {"kind": "aggregate", "fields": fields}
    elif issubclass(kind, enum.Enum):
        if _is_own_function(own.get("_new_member_")):
            raise Uncapturable("an enum that defines `__new__` cannot be described")
        members = {n: v for n, v in members.items() if n[0] != "_" and n not in kind.__members__}
        members |= {n: v for n, v in own.items() if n[0] == "_" and _is_own_function(v)}
        fields = [[name, encode(member.value)] for name, member in kind.__members__.items()]
        definition = {"kind": "enum", "fields": fields}
    elif bases == [tuple] and "_fields" in own:
        generated = (*kind._fields, *_NAMED_TUPLE_PARTS)
        bases, members = [], {n: v for n, v in members.items() if n not in generated}
        defaults = [encode(value) for value in kind._field_defaults.values()]
        definition = {"kind": "namedtuple", "fields": list(kind._fields), "defaults": defaults}
    elif "__dataclass_fields__" in own:
        fields = [[field.name, _field(field, encoder)] for field in dataclasses.fields(kind)]
        flags = {flag: getattr(kind.__dataclass_params__, flag) for flag in _DATACLASS_FLAGS}
        definition = {"kind": "dataclass", "fields": fields, "flags": flags}
    return definition | {
        "module": module_of(kind),
        "name": kind.__qualname__,
        "bases": [encode(base) for base in bases],
        "members": {name: encode(members[name]) for name in sorted(members)},
    }


def class_place(kind: type) -> tuple[str, int]:
    """Return a class's file and line. Python records the line only from 3.13 on."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return file or kind.__module__, vars(kind).get("__firstlineno__", 1)


def _is_written(name: str, value: Any) -> bool:
    """Whether the class's author wrote this member, and neither Python nor a decorator did."""
    if name.startswith("__") and name.endswith("__"):
        return _is_own_function(value) and not name.startswith("__annotate")
    return name != "_abc_impl" and not isinstance(
        value, MemberDescriptorType | GetSetDescriptorType
    )


def _is_own_function(value: Any) -> bool:
    if isinstance(value, staticmethod | classmethod):
        value = value.__func__
    if isinstance(value, FunctionType):
        generated = inspect.unwrap(value).__code__.co_filename == "<string>"
        return not generated and not has_importable_code(value)
    return isinstance(value, JITCallable)


def _field(field: dataclasses.Field[Any], encoder: Encoder) -> dict[str, Any]:
    keys = ("default", "default_factory", "init", "repr", "hash", "compare", "kw_only")
    settings = {key: getattr(field, key) for key in keys}
    return {k: encoder.encode(v) for k, v in settings.items() if v is not dataclasses.MISSING}


def _aggregate_members(kind: Any) -> dict[str, Any]:
    """Return an aggregate's methods and defaults.

    `@aggregate` makes a new class, and copies the methods to it, including inherited ones.
    """
    members = {"__init__": kind.hash_attrs[0], **vars(kind)}
    methods = {n: v for n, v in members.items() if _is_own_function(v) and _is_written(n, v)}
    return methods | getattr(kind, "__aggregate_defaults__", {})


def _aggregate_fields(kind: Any) -> dict[str, Any]:
    """Return an aggregate's fields. Before Triton 3.7, only the undecorated class has them."""
    given = inspect.getclosurevars(kind.__setattr__).nonlocals
    return dict(given.get("all_annotations") or inspect.get_annotations(given.get("cls", kind)))
