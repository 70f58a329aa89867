"""Makes functions, classes and values again from the JSON that `definitions.py` gathered.

No default, annotation or decorator is evaluated, and nothing is added to `sys.modules`.
"""

import __future__

import collections
import dataclasses
import importlib
import linecache
import pkgutil
import types
from collections.abc import Mapping
from typing import Any

import triton.language as tl
from triton.experimental.gluon._runtime import GluonJITFunction
from triton.runtime.jit import ConstexprFunction, JITFunction

from kbundle.compiler.python.loading import Rejected
from kbundle.compiler.triton.invocation import function_named
from kbundle.model.encoding import compact
from kbundle.model.specializations import Encoded

_COLLECTIONS = {"tuple": tuple, "list": list, "set": set, "frozenset": frozenset}
_DTYPES = {value.name: value for value in vars(tl).values() if type(value) is tl.dtype}


@dataclasses.dataclass(frozen=True, repr=False)
class _TorchDtype:
    """Stands in for a `torch.dtype`, so that a worker needs no torch."""

    text: str
    itemsize: int
    is_floating_point: bool
    is_complex: bool

    def __repr__(self) -> str:
        return self.text


class Rebuilder:
    def __init__(self, definitions: Mapping[str, Any]) -> None:
        self._kernel, self._definitions = definitions["kernel"], definitions["defined"]
        self._defined: dict[str, Any] = {}
        self._values: dict[bytes, Any] = {}
        self._unfilled: list[tuple[dict[str, Any], Mapping[str, Encoded]]] = []

    def kernel(self) -> Any:
        return self.value(self._kernel)

    def value(self, encoded: Encoded) -> Any:
        """Rebuild an encoded value. Raises Rejected if it cannot be made in this process."""
        try:
            value = self._decode(encoded)
            # Scopes are filled last, because functions may name each other in a circle.
            while self._unfilled:
                scope, names = self._unfilled.pop()
                scope.update(self._decode_all(names))
        except Exception as error:
            raise Rejected(
                f"{self._kernel['text']} cannot be rebuilt away from its program: {error!r}. "
                "Add it to `capture.skip`."
            ) from None
        return value

    def locate(self, source: str, line: int) -> str:
        for name, definition in self._definitions.items():
            if definition.get("source") == source:
                return f"{_file(name)}:{line}"
        return function_named(source)

    def _decode(self, encoded: Encoded) -> Any:
        if not isinstance(encoded, dict):
            return encoded
        # Equal descriptions give one object, so that `is` holds wherever it did.
        if (key := compact(encoded)) not in self._values:
            self._values[key] = self._make(encoded)
        return self._values[key]

    def _decode_all(self, named: Mapping[str, Encoded]) -> dict[str, Any]:
        return {name: self._decode(item) for name, item in named.items()}

    def _make(self, encoded: Mapping[str, Any]) -> Any:
        decode = self._decode
        match encoded:
            case {"defined": name}:
                return self._define(name)
            case {"import": name, "with": members}:
                return _module(name, vars(importlib.import_module(name)), self._decode_all(members))
            case {"import": path}:
                return pkgutil.resolve_name(path if ":" in path else f"{path}:")
            case {"module": members, "text": name}:
                return _module(name, {}, self._decode_all(members))
            case {"constexpr": inner}:
                return tl.constexpr(decode(inner))
            case {"dtype": name}:
                return _DTYPES.get(name) or tl.dtype(name)
            case {"float": text}:
                return float(text)
            case {"torch": facts, "text": text}:
                return _TorchDtype(text, **facts)
            case {"numpy": [dtype, number]}:
                return importlib.import_module("numpy").dtype(dtype).type(decode(number))
            case {"dict": pairs}:
                return {decode(key): decode(item) for key, item in pairs}
            case {"member": [kind, name]}:
                return getattr(decode(kind), name)
            case {"call": [kind, items, named]}:
                return decode(kind)(*map(decode, items), **self._decode_all(named))
            case {"instance": [kind, fields]}:
                instance = object.__new__(decode(kind))
                for name, item in fields.items():
                    object.__setattr__(instance, name, decode(item))
                return instance
        (kind,) = encoded.keys() & _COLLECTIONS.keys()
        return _COLLECTIONS[kind](map(decode, encoded[kind]))

    def _define(self, name: str) -> Any:
        if name not in self._defined:
            definition = self._definitions[name]
            if "source" in definition:
                self._defined[name] = self._decorated(self._function(name, definition), definition)
            else:
                self._defined[name] = self._class(definition)
        return self._defined[name]

    def _function(self, name: str, definition: Mapping[str, Any]) -> types.FunctionType:
        scope = {"__name__": definition["module"]}
        self._unfilled.append((scope, definition["scope"]))
        function = types.FunctionType(_code(definition["source"], _file(name)), scope)
        function.__qualname__ = definition["name"]
        function.__defaults__ = tuple(map(self._decode, definition["defaults"]))
        function.__kwdefaults__ = self._decode_all(definition["keywords"])
        return function

    def _decorated(self, function: types.FunctionType, definition: Mapping[str, Any]) -> Any:
        match definition["kind"]:
            case "python":
                vars(function).update(self._decode_all(definition["attributes"]))
                return function
            case "builtin":
                return self._decode(definition["decorator"])(function)
            case "constexpr":
                made = ConstexprFunction(function)
            case kind:
                made = (GluonJITFunction if kind == "gluon" else JITFunction)(
                    function, noinline=definition["noinline"], debug=definition["debug"]
                )
        made._unsafe_update_src(definition["source"])
        return made

    def _class(self, definition: Mapping[str, Any]) -> Any:
        kind, fields = definition["kind"], definition.get("fields", ())
        name = definition["name"].rpartition(".")[2]
        bases = tuple(map(self._decode, definition["bases"]))
        body = {"__module__": definition["module"], "__qualname__": definition["name"]}
        body |= self._decode_all(definition["members"])
        if kind == "namedtuple":
            make, defaults = collections.namedtuple, map(self._decode, definition["defaults"])
            made: Any = make(name, fields, defaults=list(defaults))
            for member, value in body.items():
                setattr(made, member, value)
            return made
        if kind == "enum":
            body |= self._decode_all(dict(fields))
        elif kind == "aggregate":
            body["__annotations__"] = self._decode_all(dict(fields))
        elif kind == "dataclass":
            body["__annotations__"] = {field: object for field, _ in fields}
            body |= {field: dataclasses.field(**self._decode_all(how)) for field, how in fields}
        made = types.new_class(name, bases, exec_body=lambda scope: _fill(scope, body))
        if kind == "dataclass":
            return dataclasses.dataclass(made, **definition["flags"])
        return tl.core._aggregate(made) if kind == "aggregate" else made


def _file(name: str) -> str:
    return f"<captured {name}>"


def _code(source: str, file: str) -> types.CodeType:
    """Compile a function's text, and put it in `linecache`, from which Triton reads it back."""
    text = f"if True:\n{source}" if source[0].isspace() else source
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    code = compile(text, file, "exec", __future__.annotations.compiler_flag, optimize=0)
    # A default may be a lambda, and the function's own code comes after those.
    return [item for item in code.co_consts if isinstance(item, types.CodeType)][-1]


def _module(name: str, imported: Mapping[str, Any], members: Mapping[str, Any]) -> Any:
    module = types.ModuleType(name)
    vars(module).update({**imported, **members})
    return module


def _fill(scope: dict[str, Any], body: Mapping[str, Any]) -> None:
    """Fill a class's scope one name at a time, since an enum's scope records each assignment."""
    for name, value in body.items():
        scope[name] = value
