"""Operators that torch builds from others, where it builds them differently on CUDA."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from kbundle.dryrun.imitation import attention, memory
from kbundle.model.devices import Profile

_aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
_on_cuda: dict[Any, Callable[..., Any]] = {}
"""Each may return NotImplemented, to leave the call to torch."""


def install(profile: Profile) -> None:
    attention.install(profile.sm)
    _on_cuda[_aten.scaled_dot_product_attention.default] = functools.partial(
        attention.attend, profile.sm
    )
    _on_cuda[_aten.one_hot.default] = _one_hot
    for op in _on_cuda:
        _library.impl(op, _kernel(op), "AutogradCPU")
    init = torch.nn.init
    init._no_grad_trunc_normal_ = functools.partial(_trunc_normal, init._no_grad_trunc_normal_)


def decompose(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with torch._C.DisableTorchFunction():
        if op in _on_cuda and memory.is_cuda(args[0]):
            result = _on_cuda[op](*args, **kwargs)
            if result is not NotImplemented:
                return result
        return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _kernel(op: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: decompose(op, args, kwargs)


def _one_hot(indices: Any, num_classes: int = -1) -> Any:
    """On the host, torch reads the indices to check their range."""
    if num_classes < 0:
        return NotImplemented
    zeros = indices.new_zeros((*indices.shape, num_classes))
    return zeros.scatter_(-1, indices.unsqueeze(-1), 1)


def _trunc_normal(original: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """torch draws again until all are in range, which reads a large tensor's made-up values."""
    if memory.is_cuda(tensor):
        with torch.no_grad():
            if not memory.is_real(tensor.zero_()):
                return tensor
    return original(tensor, *args, **kwargs)
