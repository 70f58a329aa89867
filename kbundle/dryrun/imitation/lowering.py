"""Inductor in a dry run: it allocates "cuda" tensors, and folds constants inside the dry run."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch._inductor import compile_fx, constant_folding, ir
from torch._inductor.fx_passes.joint_graph import UniformValueConstantFolder
from torch._inductor.graph import GraphLowering

from kbundle.dryrun.imitation import memory
from kbundle.dryrun.imitation.lifting import computing, lifted
from kbundle.hooks.patching import patch


def install() -> None:
    # A backward graph is compiled when it is first run, outside Dynamo.
    patch(compile_fx, compile_fx_backward=lifted()(compile_fx.compile_fx_backward))
    # A CUDA graph replays the launches of an ordinary run.
    patch(compile_fx, cudagraphify=lambda model, *args, **kwargs: model)
    folder = constant_folding.ConstantFolder
    patch(folder, run=computing()(folder.run))
    uniform = UniformValueConstantFolder
    patch(uniform, _add_peephole_patterns=computing()(uniform._add_peephole_patterns))
    # It makes a tensor of a constant that one of torch's own kernels takes.
    patch(ir, _disable_current_modes=computing)
    patch(GraphLowering, get_attr=_checking_constant(GraphLowering.get_attr))
    patch(
        torch._C._dynamo.guards,
        _empty_strided_cuda=_allocator(device="cuda"),
        _empty_strided_cpu_pinned=_allocator(pin_memory=True),
    )


def _checking_constant(get_attr: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor reads a small constant with every mode off, and writes it into the kernel."""

    def checked(graph: Any, target: str, *args: Any, **kwargs: Any) -> Any:
        constant = reduce(getattr, target.split("."), graph.module)
        if isinstance(constant, torch.Tensor):
            with lifted():
                memory.read(constant, "Inductor")
        return get_attr(graph, target, *args, **kwargs)

    return checked


def _allocator(**options: Any) -> Callable[..., Any]:
    return lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype, **options)
