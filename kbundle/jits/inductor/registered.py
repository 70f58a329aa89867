"""Describes what a program has registered with torch or changed in it, as inputs of a graph.

A shipped graph runs none of that code, so production must register just what the workload did.
"""

import functools
import os
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import is_
from types import FunctionType, MethodType
from typing import Any

import torch
from torch._inductor import config, decomposition, lowering, pattern_matcher
from torch._inductor.codegen import common
from torch._library import custom_ops, simple_registry
from torch.utils import _python_dispatch, flop_counter

from kbundle.jits.inductor.foreign import is_foreign
from kbundle.jits.triton.tools import content_of

_PACKAGES = tuple(
    f"torch.{name}"
    for name in (
        *("_inductor", "_functorch", "_decomp", "_refs", "_prims", "_subclasses", "_tensor"),
        *("_higher_order_ops", "_meta_registrations", "fx", "functional", "nn.functional"),
        *("autograd", "utils.checkpoint", "distributed.tensor", "distributed._functional"),
    )
)
"""The packages of torch that run between Dynamo's graph and the generated code."""
_HOOKS = [name for name in config._config if "custom" in name or name.endswith(("passes", "class"))]
_TRACED_KEYS = ("Autograd", "Composite", "Functionalize", "Autocast")
_OWN_OPERATORS = ("aten.", "prims.", "inductor.", "c10d", "_c10d", "_dtensor.", "symm_mem.")
_LOWERED = {op for op in lowering.lowerings if op not in lowering.fallbacks}
_searched: dict[str, tuple[dict[str, Any], list[Any], dict[str, str]]] = {}


def foreign_code() -> dict[str, str]:
    """Describe the foreign code that torch holds, by the place that holds it."""
    found = _search(_tables())
    for name, module in [*sys.modules.items()]:
        if module and (name == "torch" or name.startswith(_PACKAGES)):
            found |= _patches_of(name, vars(module))
    modes = torch.overrides._get_current_function_mode_stack()
    for mode in (*modes, *_python_dispatch._get_current_dispatch_mode_stack()):
        if is_foreign(type(mode).__module__):
            found[f"the mode {type(mode).__name__}"] = "active"
    return found


def changed_tables() -> dict[str, object]:
    """List the changes to torch's tables that add no function which is visibly foreign."""
    kernels = (name for name in torch.library._impls if name.startswith(("aten/", "prims/")))
    traced = (name for name in kernels if name.rpartition("/")[2].startswith(_TRACED_KEYS))
    places = [f"the Python kernel {name}" for name in traced]
    places += (f"Inductor's fallback for {op}" for op in _LOWERED & {*lowering.fallbacks})
    return dict.fromkeys(places, "registered")


def foreign_operators(nodes: list[Any]) -> dict[Any, list[Any]]:
    """Return each foreign operator in a graph, with the nodes that may call it."""
    found: dict[Any, list[Any]] = {}
    for node in nodes:
        for target in (node.target, *node.args[:2]):
            is_packet = isinstance(target, torch._ops.OpOverloadPacket)
            is_operator = is_packet or isinstance(target, torch._ops.OpOverload)
            if is_operator and not str(target).startswith(_OWN_OPERATORS):
                for op in [getattr(target, n) for n in target] if is_packet else [target]:
                    found.setdefault(op, []).append(node)
    return found


def operator_inputs(operator: Any, nodes: list[Any]) -> Iterator[tuple[str, object]]:
    """Label an operator. Its fake function gives only shapes, so those and its file identify it."""
    name = operator.name()
    defined, entry = custom_ops.OPDEFS.get(name), simple_registry.singleton.find(name)
    fake = getattr(defined, "_abstract_fn", None) or getattr(entry.fake_impl.kernel, "func", None)
    yield f"the schema of {name}", (str(operator._schema), sorted(map(str, operator.tags)))
    yield f"the fake function of {name}", (own := _foreign_in(fake)) and _described(own)
    yield f"the result of {name}", [*map(_layout, _results(nodes))]
    keys = [*_traced_keys(operator), *map(str, operator.py_kernels)]
    rules = len(operator.python_key_table), len(entry.torch_dispatch_rules._data)
    yield f"what is registered for {name}", (keys, rules, bool(defined and defined._backward_fn))


def is_traced_into(operator: Any, nodes: list[Any]) -> bool:
    """Whether tracing runs the operator's kernels, which may be C++ and so run unseen."""
    keys = " ".join(_traced_keys(operator))
    has_gradient = any(result.requires_grad for result in _results(nodes))
    return "CompositeImplicit" in keys or (has_gradient and "Autograd" in keys)


def _traced_keys(operator: Any) -> list[str]:
    lines = torch._C._dispatch_dump(operator.name()).splitlines()
    keys = (line.partition(":")[0] for line in lines if "fallthrough" not in line)
    return [key for key in keys if key.startswith(_TRACED_KEYS) and "Explicit" not in key]


def _results(nodes: list[Any]) -> list[torch.Tensor]:
    values = [node.meta.get("val", node.meta.get("example_value")) for node in nodes]
    return [v for v in torch.utils._pytree.tree_leaves(values) if isinstance(v, torch.Tensor)]


def _layout(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} {[*tensor.shape]} {tensor.stride()} {tensor.device}"


def _tables() -> Iterator[tuple[str, Any]]:
    yield "the lowering of ", lowering.lowerings
    yield "the decomposition of ", decomposition.decompositions
    yield "the layout constraint of ", lowering._maybe_layout_constraints
    yield "the FLOP formula of ", flop_counter.flop_registry
    yield "Inductor's pass for ", common.custom_backend_passes
    yield (
        "Inductor's back end, in its ",
        getattr(common.device_codegens.get("cuda"), "__dict__", {}),
    )
    yield "Inductor's ", {"choices": type(torch._inductor.virtualized.V.choices)}
    for stage, table in torch._decomp.global_decomposition_table.items():
        yield f"the {stage} decomposition of ", table
    for name in _HOOKS:
        hooks = functools.reduce(getattr, name.split("."), config)
        yield f"{name} ", dict(enumerate(hooks if isinstance(hooks, list | tuple) else [hooks]))
    for packet in [*vars(torch.ops.aten).values()]:
        for op in getattr(packet, "__dict__", {}).values():
            if isinstance(op, torch._ops.OpOverload) and op.py_kernels:
                yield f"{op.name()} for ", op.py_kernels
    for name in [name for name in sys.modules if name.startswith("torch._inductor.fx_passes")]:
        for value in vars(sys.modules[name]).values():
            if type(value) in (dict, list, pattern_matcher.PatternMatcherPass):
                yield from _patterns(value)


def _patches_of(name: str, scope: dict[str, Any]) -> dict[str, str]:
    """Find foreign code in a module and its classes. The result is kept until either changes."""
    tables, held, found = _searched.get(name) or ({}, [scope], {})
    now = [*chain.from_iterable(table.values() for table in tables.values())]
    if len(now) != len(held) or not all(map(is_, now, held)):
        classes = (v for v in scope.values() if issubclass(type(v), type) and v.__module__ == name)
        tables = {f"{name}.": scope} | {f"{name}.{c.__name__}.": vars(c) for c in classes}
        held = [*chain.from_iterable(table.values() for table in tables.values())]
        _searched[name] = tables, held, (found := _search(tables.items()))
    return found


def _search(tables: Iterable[tuple[str, Any]]) -> dict[str, str]:
    return {
        f"{label}{key}": _described(own)
        for label, table in tables
        for key, value in [*table.items()]
        if (callable(value) or type(value) is classmethod) and (own := _foreign_in(value))
    }


def _patterns(value: Any) -> Iterator[tuple[str, Any]]:
    held = value.values() if type(value) is dict else value if type(value) is list else [value]
    for matcher in held:
        if type(matcher) is pattern_matcher.PatternMatcherPass:
            for entry in (entry for entries in matcher.patterns.values() for entry in entries):
                # A replacement's functions are in the closure of its check.
                cells = getattr(entry.extra_check, "__closure__", None) or ()
                parts = [*vars(entry).values(), *(cell.cell_contents for cell in cells)]
                own = filter(None, map(_foreign_in, filter(callable, parts)))
                yield "the pattern ", {part.__qualname__: part for part in own}


def _foreign_in(value: Any) -> Any:
    """Return the foreign function or class that `value` is or wraps, if there is any."""
    kind = type(value)
    if kind is FunctionType:
        if is_foreign(value.__globals__.get("__name__")):
            return value
        return (wrapped := getattr(value, "__wrapped__", None)) and _foreign_in(wrapped)
    if kind in (MethodType, staticmethod, classmethod, functools.partial):
        return _foreign_in(value.func if kind is functools.partial else value.__func__)
    kind = value if issubclass(kind, type) else kind
    return kind if is_foreign(kind.__module__) else None


def _described(own: Any) -> str:
    """Name foreign code with a digest of its file, since an edit could change where it applies."""
    file = getattr(sys.modules.get(own.__module__), "__file__", None) or ""
    file = own.__code__.co_filename if type(own) is FunctionType else file
    return f"{own.__name__} in {os.path.basename(file)} at {content_of(file) or '':.12}"
