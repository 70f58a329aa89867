"""Describes the sizes for which Dynamo traced a graph, so that a replay can tell what it lacks."""

import re
import sys
from collections.abc import Iterator, Mapping
from traceback import walk_stack
from typing import Any

import sympy
import torch
from torch._guards import TracingContext

from kbundle.jits.inductor import lookups
from kbundle.jits.inductor.foreign import is_foreign
from kbundle.providers.captured.size_risks import SeenGraph, SeenSize

_VARIABLE = re.compile(r"\b[LG]\['(\w+)'\]")
_MEMBER = re.compile(r"\._(?:modules|buffers|parameters)\['(\w+)'\]")
_STATE = re.compile(r"^L\['self'\]|\._(modules|buffers|parameters)\[|\.grad$")
_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(.*?)(?:_at_\d+)+$")
_MARKS = [f"_dynamo_{kind}_indices" for kind in ("dynamic", "weak_dynamic", "propagated_dynamic")]
_PROBES = sorted({*range(2, 17), *(2**power + odd for power in range(4, 17) for odd in (0, 1))})
"""The sizes that are tried against a graph's guards."""


def of_current_graph() -> SeenGraph | None:
    """Describe the graph that Inductor has just compiled or loaded.

    It gives None unless Dynamo called Inductor itself. Ahead-of-time compiles, and servers with a
    back end of their own such as vLLM, drop Dynamo's guards and never trace again for a size.
    """
    if not ((output := _calling_graph()) and (code := lookups.root_code(TracingContext.get()))):
        return None
    tensors = [a for a in output.graphargs if a.source and a.is_tensor and _is_on_gpu(a)]
    inputs = [argument for argument in tensors if not _is_state(argument)]
    inputs.sort(key=lambda argument: _name(argument.source).startswith("G["))  # Globals go last.
    guards = _guards_by_symbol(output.shape_env)
    sizes = tuple(size for argument in inputs for size in _sizes_of(argument, guards))
    buffers = (a for a in tensors if "._buffers[" in _name(a.source) and a.fake_tensor.dim() > 2)
    buffer = next((f"{spell(a.source)} of shape {(*a.example.shape,)}" for a in buffers), "")
    *scope, name = code.co_qualname.replace("<locals>.", "").split(".")
    function = ".".join([*scope, _RESUMED.sub(r"\1", name)])
    conditions = (
        f"{torch.get_default_dtype()} as the default",
        "gradients" if torch.is_grad_enabled() else "no gradients",
        "autocast" if torch.is_autocast_enabled("cuda") else "no autocast",
        *(f"{spell(argument.source)} of {argument.fake_tensor.dtype}" for argument in inputs),
    )
    return SeenGraph(function, code.co_filename, code.co_firstlineno, sizes, buffer, conditions)


def spell(source: Any) -> str:
    """Spell one of Dynamo's sources as the program would: `L['x'].size()[0]` is `x.size(0)`."""
    text = _MEMBER.sub(r".\1", _VARIABLE.sub(r"\1", _name(source)))
    return re.sub(r"\(\)\[(\d+)\]$", r"(\1)", text)


def fails(guard: Any, sizes: Mapping[Any, Any]) -> bool:
    """Whether a guard is false for these sizes, or divides by zero."""
    try:
        return guard.xreplace(sizes) is sympy.false
    except (ZeroDivisionError, AssertionError):
        return True


def _calling_graph() -> Any:
    """Return Dynamo's `OutputGraph`, if only torch's code lies between it and this call."""
    for frame, _ in walk_stack(sys._getframe()):
        if frame.f_code.co_qualname == "OutputGraph.call_user_compiler":
            return frame.f_locals["self"]
        if is_foreign(frame.f_globals.get("__name__")):
            break
    return None


def _name(source: Any) -> str:
    return str(source.name() if callable(source.name) else source.name)


def _is_on_gpu(argument: Any) -> bool:
    tensor = argument.fake_tensor
    return isinstance(tensor, torch.Tensor) and tensor.is_cuda and not tensor.is_nested


def _is_state(argument: Any) -> bool:
    """Whether a tensor belongs to a module or an optimizer, and so does not vary with a request."""
    return (
        isinstance(argument.example, torch.nn.Parameter)
        or argument.source.guard_source.is_unspecialized_nn_module()
        or bool(_STATE.search(_name(argument.source)))
    )


def _sizes_of(argument: Any, guards: Mapping[Any, set[Any]]) -> Iterator[SeenSize]:
    tensor, real = argument.fake_tensor, argument.example
    marked = {dimension for mark in _MARKS for dimension in getattr(real, mark, ())}
    is_all_dynamic = not torch._dynamo.config.assume_static_by_default
    for dimension, size in enumerate(tensor.shape):
        expr = size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
        if isinstance(size, torch.SymInt) and size.node.hint is None:
            continue  # An unbacked size has no guards, and serves 0 and 1 too.
        own = guards.get(expr, ())
        yield SeenSize(
            spell(argument.source),
            dimension,
            int(size.node.hint if isinstance(size, torch.SymInt) else size),
            is_index=not (tensor.is_floating_point() or tensor.is_complex()),
            symbol="" if expr.is_Integer else str(expr),
            is_declared=is_all_dynamic or dimension in marked,
            is_assumed_equal=not expr.is_Integer and _is_duck_sized(tensor, dimension),
            refused=tuple(
                n for n in _PROBES if any(fails(g, {expr: sympy.Integer(n)}) for g in own)
            ),
        )


def _is_duck_sized(tensor: Any, dimension: int) -> bool:
    """Whether Dynamo gave this dimension an earlier one's symbol, only because they were equal."""
    *earlier, own = (
        size.node._expr if isinstance(size, torch.SymInt) else size
        for size in tensor.shape[: dimension + 1]
    )
    return own in earlier


def _guards_by_symbol(shape_env: Any) -> dict[Any, set[Any]]:
    """Group the guards that restrict a single size.

    Two kinds are left out: those that exclude one value, which seldom changes a kernel, and those
    that keep indices within 32 bits.
    """
    found: dict[Any, set[Any]] = {}
    for guard in {guard.expr.xreplace(shape_env.replacements) for guard in shape_env.guards}:
        excludes_one = isinstance(guard, sympy.Ne) and not guard.atoms(sympy.Function)
        is_about_32_bits = any(abs(n) >= 2**31 - 1 for n in guard.atoms(sympy.Integer))
        if len(guard.free_symbols) == 1 and not (excludes_one or is_about_32_bits):
            found.setdefault(next(iter(guard.free_symbols)), set()).add(guard)
    return found
