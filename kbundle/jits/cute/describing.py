"""Describes a traced module as a specialization, whose definitions are the compiler's input."""

import inspect
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import cutlass
from cutlass.cute import runtime
from cutlass.cute.typing import SymInt

from kbundle.jits.cute import NAME
from kbundle.jits.cute.names import kernel_name
from kbundle.jits.names import place_of
from kbundle.jits.traced import constant, spelled
from kbundle.model.candidates import Value
from kbundle.model.definitions import Definitions
from kbundle.model.specializations import Specialization
from kbundle.model.targets import Target

_DUMP = re.compile(r"dump-cubin-path='[^']*'")
_NUMERIC = re.compile(r"\b(Int|Uint|Float|BFloat)\d+\b")


def entry_name(text: str, mangled: str, function: Any) -> str:
    """Return a name for the host function that does not depend on its arguments, if that is safe.

    CuTe mangles every argument into the name, even a scalar that is only passed at run time.
    """
    plain = f"cutlass_{function.__name__}"
    is_used = re.search(rf'@"?{re.escape(mangled)}\b', text)
    return plain if mangled.startswith(plain) and not is_used else mangled


def specialization(
    text: str,
    pipeline: str,
    target: Target,
    function: Any,
    signature: inspect.Signature,
    args: Sequence[Any],
) -> Specialization:
    kernel, options = kernel_name(function, args), " ".join(_DUMP.sub("", pipeline).split())
    payload = {"module": text, "pipeline": options, "cuda": cuda_version()}
    definitions = Definitions.of(payload, {kernel: place_of(function)})
    arguments = {name: constant(value) for name, value in _arguments(signature, args)}
    return Specialization(NAME, target, definitions, kernel, arguments, is_traced=True)


def cuda_version() -> str:
    """Return the CUDA version of CuTe's compiler.

    Of two installed, the driver's version decides.
    """
    return f"{cutlass.CUDA_VERSION.major}.{cutlass.CUDA_VERSION.minor}"


def is_passed(parameter: inspect.Parameter, value: object) -> bool:
    """Whether an argument is certainly a run-time scalar, whose value tracing never sees."""
    annotation = str(parameter.annotation)
    is_number = type(value) in (int, float) or isinstance(value, cutlass.Numeric)
    return is_number and "Constexpr" not in annotation and bool(_NUMERIC.search(annotation))


def _arguments(signature: inspect.Signature, args: Sequence[Any]) -> Iterator[tuple[str, Value]]:
    for parameter, value in zip(signature.parameters.values(), args, strict=False):
        if parameter.name == "self":
            yield from _settings(value)
        elif is_passed(parameter, value):
            yield parameter.name, type(value).__name__
        elif (text := _spelled(value, parameter)) is not None:
            yield parameter.name, text


def _settings(owner: object) -> Iterator[tuple[str, Value]]:
    """Yield the attributes of an object that are named after its constructor's parameters."""
    codes = (getattr(vars(kind).get("__init__"), "__code__", None) for kind in type(owner).__mro__)
    names = (c.co_varnames[1 : c.co_argcount + c.co_kwonlyargcount] for c in codes if c)
    for name in chain.from_iterable(names):
        value = getattr(owner, "__dict__", {}).get(name)
        if isinstance(value, int | float | str | tuple | type):
            yield f"self.{name}", spelled(value)


def _spelled(value: Any, parameter: inspect.Parameter) -> Value | None:
    if isinstance(value, runtime._Tensor):
        dtype, _, layout = value.__cache_key__
        return f"{dtype.__name__}{layout.rpartition(' o ')[2]}"
    if isinstance(value, runtime._FakeTensor):
        extents = ("?" if isinstance(each, SymInt) else str(each) for each in value.shape)
        return f"{value.element_type.__name__}({','.join(extents)})"
    if value is not None and "Constexpr" in str(parameter.annotation):
        return spelled(value)
    return spelled(value.dtype) if hasattr(value, "dtype") else None
