"""Inductor in a dry run: it allocates "cuda" tensors, and is refused whatever it must time."""

from collections.abc import Callable
from functools import reduce, wraps
from typing import Any

import torch
from torch._inductor import compile_fx, config, constant_folding, ir
from torch._inductor.fx_passes.joint_graph import UniformValueConstantFolder
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.benchmarking import benchmarker

from kbundle.dryrun.errors import refuse
from kbundle.dryrun.imitation import memory
from kbundle.dryrun.imitation.lifting import computing, is_lifted, lifted

_TIMES = "which chooses kernels by timing them"
_REFUSED = {
    "max_autotune": _TIMES,
    "max_autotune_gemm": _TIMES,
    "benchmark_fusion": _TIMES,
    "benchmark_combo_kernel": _TIMES,
    "triton.multi_kernel": _TIMES,
    "freezing": "which computes with the weights as it compiles",
    "cpp_wrapper": "which launches kernels from C++",
}


def install() -> None:
    compile_fx._compile_fx_inner = _checking_options(compile_fx._compile_fx_inner)
    # A backward graph is compiled when it is first run, outside Dynamo.
    compile_fx.compile_fx_backward = lifted()(compile_fx.compile_fx_backward)
    # A CUDA graph replays the launches of an ordinary run.
    compile_fx.cudagraphify = lambda model, *args, **kwargs: model
    folder = constant_folding.ConstantFolder
    folder.run = computing()(folder.run)
    uniform = UniformValueConstantFolder
    uniform._add_peephole_patterns = computing()(uniform._add_peephole_patterns)
    # It makes a tensor of a constant that one of torch's own kernels takes.
    ir._disable_current_modes = computing
    GraphLowering.get_attr = _checking_constant(GraphLowering.get_attr)
    for name in ("benchmark", "benchmark_gpu"):
        setattr(benchmarker, name, _not_while_compiling(getattr(benchmarker, name)))
    vars(torch._C._dynamo.guards).update(
        _empty_strided_cuda=_allocator(device="cuda"),
        _empty_strided_cpu_pinned=_allocator(pin_memory=True),
    )


def _checking_options(compile_graph: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(compile_graph)
    def checked(*args: Any, **kwargs: Any) -> Any:
        for option, reason in _REFUSED.items():
            if reduce(getattr, option.split("."), config):
                refuse(f"compile with Inductor's `{option}`, {reason}")
        return compile_graph(*args, **kwargs)

    return checked


def _checking_constant(get_attr: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor reads a small constant with every mode off, and writes it into the kernel."""

    def checked(graph: Any, target: str, *args: Any, **kwargs: Any) -> Any:
        constant = reduce(getattr, target.split("."), graph.module)
        if isinstance(constant, torch.Tensor):
            with lifted():
                memory.read(constant, "Inductor")
        return get_attr(graph, target, *args, **kwargs)

    return checked


def _not_while_compiling(benchmark: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if is_lifted():
            refuse("let Inductor choose between kernels by timing them as it compiles")
        return benchmark(*args, **kwargs)

    return guarded


def _allocator(**options: Any) -> Callable[..., Any]:
    return lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype, **options)
