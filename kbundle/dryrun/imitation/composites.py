"""Operators that torch builds from others, where it builds them differently on CUDA.

A Python kernel on CUDA takes such an operator whole. torch would take it apart at the host's
autograd key, before the dry run's mode sees it, so a kernel at that key decides.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch._library.utils import lookup_op

from kbundle.dryrun.imitation import attention, memory, overrides
from kbundle.dryrun.imitation.kernels import has_kernel, has_python_body
from kbundle.dryrun.imitation.placement import is_faking
from kbundle.dryrun.traits import tensors_in
from kbundle.hooks.patching import patch
from kbundle.model.devices import Profile

_aten = torch.ops.aten
_Key = torch._C.DispatchKey
_library = torch.library.Library("aten", "IMPL")
_on_cuda: dict[Any, Callable[..., Any]] = {}
"""Each may return NotImplemented, to leave the call to torch."""
_routed: set[str] = set()
"""Operators whose kernel at the host's autograd key came with an override."""


def install(profile: Profile) -> None:
    attention.install(profile.sm)
    _on_cuda[_aten.scaled_dot_product_attention.default] = functools.partial(
        attention.attend, profile.sm
    )
    _on_cuda[_aten.one_hot.default] = _one_hot
    for op in _on_cuda:
        _library.impl(op, functools.partial(_route, op.name()), "AutogradCPU", with_keyset=True)
    library = torch.library.Library
    patch(library, impl=_routing(library.impl), _destroy=_unrouting(library._destroy))
    draw = functools.partial(_trunc_normal, torch.nn.init._no_grad_trunc_normal_)
    patch(torch.nn.init, _no_grad_trunc_normal_=draw)


def decompose(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with torch._C.DisableTorchFunction():
        if op in _on_cuda and memory.is_cuda(args[0]):
            result = _on_cuda[op](*args, **kwargs)
            if result is not NotImplemented:
                return result
        return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def is_overridden(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    tensors = tensors_in((*args, *kwargs.values()))
    return overrides.applies(op) and any(map(memory.is_cuda, tensors))


def _route(name: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    op = lookup_op(name)
    if not is_faking() and is_overridden(op, args, kwargs):
        # Not by way of the mode, below which autograd would miss what the kernel calls.
        on_cuda = torch._C.DispatchKeySet(_Key.AutogradCUDA).add(_Key.CUDA)
        return overrides.run_body(op, on_cuda, args, kwargs)
    if has_kernel(name, "CPU") and not is_faking():
        return overrides.run_body(op, torch._C.DispatchKeySet(_Key.CPU), args, kwargs)
    return decompose(op, args, kwargs)


def _routing(impl: Callable[..., Any]) -> Any:
    @functools.wraps(impl)
    def register(library: Any, op_name: Any, *args: Any, **kwargs: Any) -> None:
        impl(library, op_name, *args, **kwargs)
        if _needs_route(name := overrides.full_name(library, op_name)):
            # The program's library may be tied to one key. This one lasts as long as it does.
            if not hasattr(library, "_kbundle_routes"):
                library._kbundle_routes = torch.library.Library(library.ns, "IMPL")
            route = functools.partial(_route, name)
            with warnings.catch_warnings(action="ignore"):
                impl(
                    library._kbundle_routes,
                    name,
                    route,
                    "AutogradCPU",
                    with_keyset=True,
                    allow_override=True,
                )
            _routed.add(name)

    return register


def _unrouting(destroy: Callable[..., Any]) -> Any:
    def destroy_both(library: Any) -> None:
        if routes := vars(library).pop("_kbundle_routes", None):
            destroy(routes)
        destroy(library)

    return destroy_both


def _needs_route(name: str) -> bool:
    return (
        has_kernel(name, "CompositeImplicitAutograd")
        and has_kernel(name, "CUDA")
        and not has_kernel(name, "CPU")
        and (name in _routed or not has_kernel(name, "AutogradCPU"))
        and has_python_body(lookup_op(name), "CUDA", generic=False)
    )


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
