"""Makes Inductor optimize a dynamic graph for the sizes that the bundle's kernels were made for.

Inductor picks block sizes, splits and fusions by its *hints*: the sizes of the call that it
compiles for. A first call with other sizes would ask for other kernels. So a replay records each
dynamic graph's hints, and production answers Inductor's heuristics with the nearest of those.

The code is still right for the call. Only the hints that torch offers for optimization are
replaced. Guards, and with them masks, divisibility, persistent reductions and the width of indices,
are still decided by the call's real sizes.
"""

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from json import loads
from typing import Any
from weakref import WeakKeyDictionary

import sympy
import torch
from torch._functorch import partitioners
from torch._guards import TracingContext
from torch._inductor import compile_fx, config
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.sizevars import SizeVarAllocator
from torch.fx.experimental.symbolic_shapes import free_symbols

from kbundle.hooks.patching import patch, require
from kbundle.hooks.watching import after_import
from kbundle.jits.inductor import duck_sizing, seen_sizes
from kbundle.jits.triton.naming import GENERATED, kernel_name
from kbundle.model.builds import Build
from kbundle.model.encoding import compact, digest
from kbundle.providers.captured.answers import Answers
from kbundle.runtime.devices.current import current_device

_NAME = "the size hints of dynamic graphs"
_PADDING = "torch._inductor.fx_passes.pad_mm"
_HEURISTICS = {
    "num_splits",
    "create_multilayer",
    "codegen_kernel",
    "tile_ranges",
    "_pick_split_size",
}
"""Inductor's functions that only optimize, yet ask for a hint in the way that guards do too."""
_SHARED_GETTERS = ("replace_backed_symbols_with_hints", "symbolic_hint", "size_hint")
"""The getters that both guards and heuristics call. A release has only some of them."""
_IS_TORCH_2_11 = hasattr(SizeVarAllocator, "symbolic_hint")
_TABLE_INDEX = re.compile(r"\b(kernel|constant_args)_idx = \d+")
"""These count all of a process's calls of Triton kernels, so they depend on the order of graphs."""
_SCAN = re.compile("cum(sum|prod|max|min)|scan")
_MAX_GRID_X, _MAX_GRID_Y = 2**31 - 1, 65535


@dataclass
class _Hints:
    """The hints of the graph that is being compiled."""

    actual: dict[Any, int]
    """The size of each symbol in this call."""
    shipped: dict[Any, Any] = field(default_factory=dict)
    """The sizes that Inductor's heuristics are told instead. It is empty if they get the truth."""
    were_read: bool = False
    """Whether Inductor generated code. A graph from a cache was made for another call's hints."""


_by_shape_env: WeakKeyDictionary[Any, _Hints] = WeakKeyDictionary()


def install(answers: Answers) -> None:
    require("torch._inductor.sizevars:SizeVarAllocator.remove_precomputed_replacements")
    stock_compile, stock_init = compile_fx._compile_fx_main, CachingAutotuner.__init__

    def compile_graph(graph: Any, arguments: Any, *rest: Any, **named: Any) -> Any:
        if not isinstance(graph, torch.fx.GraphModule):
            return stock_compile(graph, arguments, *rest, **named)
        inputs = [*_inputs(graph, arguments)]
        if not any(value.is_cuda for value in _tensors(graph, inputs)):
            return stock_compile(graph, arguments, *rest, **named)
        shape_env = next((size.node.shape_env for size in _dynamic_sizes(inputs)), None)
        if shape_env:
            sizes = {s: shape_env.backed_var_to_val.get(s) for s in free_symbols(inputs)}
            hints = _Hints({s: int(n) for s, n in sizes.items() if isinstance(n, sympy.Integer)})
            build = _build_for(graph, inputs)
            if (shipped := answers.shipped_hints(build)) and _can_replace_hints(graph, inputs):
                hints.shipped = _nearest(shipped, hints.actual, shape_env)
            _by_shape_env[shape_env] = hints
        compiled = stock_compile(graph, arguments, *rest, **named)
        if shape_env and hints.were_read and hints.actual:
            answers.keep_hints(_with_sizes(build, hints.actual, shape_env))
        if shape_env:
            duck_sizing.keep(answers, shape_env)
        answers.saw_graph(seen_sizes.of_current_graph)
        return compiled

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(self, *args, **kwargs)
        context = TracingContext.try_get()
        shape_env = context and context.fake_mode and context.fake_mode.shape_env
        if shape_env and (differing := dict(_differing_sizes(shape_env))):
            answers.made_for_other_sizes(kernel_name(self.fn), differing)

    patch(compile_fx, _compile_fx_main=compile_graph)
    patch(CachingAutotuner, __init__=__init__)
    _replace_getters()
    duck_sizing.install(answers)
    after_import(_PADDING, _replace_padding_hints)


def _replace_padding_hints() -> None:
    """The hints decide whether Inductor asks about padding a matrix product at all."""
    pad_mm = sys.modules[_PADDING]
    if stock := getattr(pad_mm, "hint_symbols", None):
        patch(pad_mm, hint_symbols=lambda sizes: stock([*map(_shipped_size, sizes)]))


def _replace_getters() -> None:
    def replacing(stock: Callable[..., Any], *, only_for_heuristics: bool) -> Callable[..., Any]:
        def get_hint(self: Any, expr: Any, *args: Any, **kwargs: Any) -> Any:
            if hints := _by_shape_env.get(self.shape_env):
                hints.were_read = True
                # A caller that accepts a fallback cannot be relying on the value either.
                is_safe = (
                    not only_for_heuristics
                    or kwargs.get("fallback") is not None
                    or sys._getframe(1).f_code.co_name in _HEURISTICS
                )
                if hints.shipped and is_safe and isinstance(expr, sympy.Expr):
                    expr = self.remove_precomputed_replacements(expr)
                    expr = expr.xreplace(self.shape_env.replacements).xreplace(hints.shipped)
            return stock(self, expr, *args, **kwargs)

        return get_hint

    for name in ("optimization_hint", *filter(vars(SizeVarAllocator).get, _SHARED_GETTERS)):
        getter = getattr(SizeVarAllocator, name)
        is_shared = name in _SHARED_GETTERS
        patch(SizeVarAllocator, **{name: replacing(getter, only_for_heuristics=is_shared)})
    # The partitioner weighs tensors by their hints, to choose what the backward pass recomputes.
    name = "optimization_hint" if hasattr(partitioners, "optimization_hint") else "size_hint"
    stock = getattr(partitioners, name)
    patch(partitioners, **{name: lambda size, *a, **k: stock(_shipped_size(size), *a, **k)})


def _shipped_size(size: Any) -> Any:
    if isinstance(size, torch.SymInt) and (hints := _by_shape_env.get(size.node.shape_env)):
        value = size.node.expr.xreplace(hints.shipped)
        return int(value) if value.is_Integer else size
    return size


def _inputs(graph: Any, arguments: Sequence[Any]) -> Iterator[Any]:
    """Yield the graph's symbolic tensors and integers. The `arguments` may be real tensors."""
    placeholders = (node for node in graph.graph.nodes if node.op == "placeholder")
    for node, argument in zip(placeholders, arguments, strict=False):
        value = node.meta.get("example_value", node.meta.get("val", argument))
        if isinstance(value, torch.SymInt) or _is_dense(value):
            yield value


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def _tensors(graph: Any, inputs: list[Any]) -> Iterator[Any]:
    results = (node.meta.get("example_value", node.meta.get("val")) for node in graph.graph.nodes)
    return filter(_is_dense, torch.utils._pytree.tree_leaves([*inputs, *results]))


def _dynamic_sizes(inputs: list[Any]) -> Iterator[Any]:
    sizes = (size for value in inputs for size in getattr(value, "shape", [value]))
    return (size for size in sizes if isinstance(size, torch.SymInt) and size.node.shape_env)


def _build_for(graph: Any, inputs: list[Any]) -> Build:
    """Identify a graph whatever its sizes. A wrong match can cause a miss, but no wrong code."""
    layouts = [
        f"{v.dtype} {v.shape} {v.stride()} {v.requires_grad}" if _is_dense(v) else str(v)
        for v in inputs
    ]
    code, sm = _TABLE_INDEX.sub("", graph.code), current_device().profile.sm
    return Build(GENERATED, _NAME, digest([code, layouts, torch.is_grad_enabled(), sm]))


def _with_sizes(build: Build, sizes: Mapping[Any, int], shape_env: Any) -> Build:
    """Add each symbol's hint, and the least and the most that the graph's guards allow it to be."""
    record = {}
    for symbol, size in sizes.items():
        allowed = shape_env.var_to_range[symbol]
        bounds = (int(end) if end.is_Integer else None for end in (allowed.lower, allowed.upper))
        record[str(symbol)] = [size, *bounds]
    variant = digest(record)[:16]
    return Build(build.tool, build.name, build.key, variant=variant).giving(
        variant, answer=compact(record)
    )


def _nearest(builds: Sequence[Build], actual: Mapping[Any, int], shape_env: Any) -> dict[Any, Any]:
    """Return the nearest shipped hints under which this call takes the same branches, if any."""

    def distance(sizes: Mapping[Any, int]) -> tuple[int, int]:
        pairs = [(sizes[symbol], size) for symbol, size in actual.items()]
        doublings = sum(abs(_power_of_two(a) - _power_of_two(b)) for a, b in pairs)
        return doublings, sum(abs(a - b) for a, b in pairs)

    def allows(bounds: Sequence[Any], size: int) -> bool:
        _, least, most = bounds
        return (least is None or least <= size) and (most is None or size <= most)

    fitting = [
        {symbol: int(record[str(symbol)][0]) for symbol in actual}
        for record in (loads(build.read("answer")) for build in builds)
        if all(str(s) in record and allows(record[str(s)], size) for s, size in actual.items())
    ]
    if actual in fitting:
        return {}
    guards = {guard.expr for guard in shape_env.guards}
    for sizes in sorted(fitting, key=distance):
        hints = {symbol: sympy.Integer(size) for symbol, size in sizes.items()}
        if not any(seen_sizes.fails(guard, hints) for guard in guards):
            return hints
    return {}


def _can_replace_hints(graph: Any, inputs: list[Any]) -> bool:
    """Whether other hints are harmless. Inductor checks the limits of a grid only against hints."""
    triton = config.triton
    if triton.cooperative_reductions or triton.force_cooperative_reductions:
        return False
    if (triton.max_tiles or 2) > 2 or triton.prefer_nd_tiling:
        return False
    # That release sizes the tensors that it benchmarks on by a mixture of both kinds of hint.
    if _IS_TORCH_2_11 and (
        config.max_autotune
        or config.max_autotune_gemm
        or config.benchmark_fusion
        or config.benchmark_combo_kernel
        or triton.autotune_at_compile_time
    ):
        return False
    for node in graph.graph.nodes:
        # A split scan launches one row of blocks for each row of its tensor.
        if node.op != "placeholder" and _SCAN.search(str(node.target)):
            results = torch.utils._pytree.tree_leaves(node.meta.get("example_value"))
            for sizes in (_real_shape(t) for t in results if _is_dense(t)):
                if sympy.prod(sorted(sizes)[1:]) > _MAX_GRID_Y:
                    return False
    return all(sympy.prod(_real_shape(t)) <= _MAX_GRID_X for t in _tensors(graph, inputs))


def _real_shape(tensor: Any) -> list[int]:
    """A size that depends on data has no hint to replace, and counts as 1."""
    return [size if isinstance(size, int) else size.node.hint or 1 for size in tensor.shape]


def _differing_sizes(shape_env: Any) -> Iterator[tuple[str, tuple[int, int]]]:
    """Yield the name, real size and shipped hint of each size that rounds to another power of 2."""
    hints = _by_shape_env.get(shape_env, _Hints({}))
    for symbol, shipped in hints.shipped.items():
        if _power_of_two(actual := hints.actual[symbol]) != _power_of_two(int(shipped)):
            sources = shape_env.var_to_sources.get(symbol)
            yield seen_sizes.spell(sources[0]) if sources else str(symbol), (actual, int(shipped))


def _power_of_two(size: int) -> int:
    return (size - 1).bit_length()
