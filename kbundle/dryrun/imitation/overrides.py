"""Python kernels that take over torch's own operators on CUDA. They may launch Triton kernels."""

import functools
import importlib
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
from torch._library.utils import lookup_op

from kbundle.dryrun.imitation.kernels import has_python_body
from kbundle.dryrun.imitation.placement import placed
from kbundle.dryrun.imitation.threads import seeing_calls
from kbundle.hooks.patching import patch


class _Declined(threading.local):
    ops: tuple[Any, ...] = ()
    """Those whose override has handed the call under way to the kernel that it replaced."""


_declined = _Declined()
_latest: dict[str, Callable[..., Any]] = {}
"""By operator, the last Python kernel registered on CUDA. Each takes the dispatch keys first."""


def install(*, cuda_build: bool) -> None:
    library = torch.library.Library
    patch(library, impl=_noting(library.impl))
    patch(torch.library, get_kernel=functools.partial(_get_kernel, torch.library.get_kernel))
    if registry := sys.modules.get("torch._native.registry"):
        _register_torchs_own(registry, cuda_build)


def applies(op: Any) -> bool:
    # A library that is collected takes its kernels along and tells nobody, so a yes is checked.
    return _was_overridden(op) and not is_declined(op) and _is_overridden(op)


def is_declined(op: Any) -> bool:
    return op in _declined.ops


def run_body(op: Any, keys: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call the Python kernel that `keys` select. It is the program's code, and may say "cuda"."""
    with ExitStack() as stack:
        if torch._C._is_torch_function_all_disabled():
            # Autocast and composite operators call it with the modes off.
            stack.enter_context(torch._C._EnableTorchFunction())
            stack.enter_context(torch._C.DisableTorchFunctionSubclass())
        stack.enter_context(seeing_calls())
        return placed(None, op._handle.redispatch_boxed, keys, *args, **kwargs)


def _is_overridden(op: Any) -> bool:
    return has_python_body(op, "CUDA", generic=False)


_was_overridden = functools.cache(_is_overridden)


def full_name(library: Any, op_name: Any) -> str:
    name = op_name if isinstance(op_name, str) else op_name.name()
    return name if "::" in name else f"{library.ns}::{name}"


def _noting(impl: Callable[..., Any]) -> Any:
    @functools.wraps(impl)
    def register(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **how: Any) -> None:
        impl(library, op_name, fn, dispatch_key, **how)
        _was_overridden.cache_clear()
        if (dispatch_key or library.dispatch_key) == "CUDA":
            _latest[full_name(library, op_name)] = (
                fn if how.get("with_keyset") else lambda _, /, *args, **kwargs: fn(*args, **kwargs)
            )

    return register


def _get_kernel(stock: Callable[..., Any], op: Any, dispatch_key: Any) -> Any:
    """An override hands the calls that it does not want to the kernel that it replaced."""
    if dispatch_key not in ("CUDA", torch._C.DispatchKey.CUDA):
        return stock(op, dispatch_key)
    overload = lookup_op(op) if isinstance(op, str) else getattr(op, "_opoverload", op)
    if _is_overridden(overload) and overload.name() in _latest:
        # Under a mode, torch's handle to a Python kernel calls the newest one, which is the caller.
        return SimpleNamespace(call_boxed=_latest[overload.name()])
    if overload.namespace != "aten" and has_python_body(overload, "CUDA"):
        return stock(op, dispatch_key)
    return SimpleNamespace(call_boxed=functools.partial(_call_replaced, overload))


def _call_replaced(op: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    outer = _declined.ops
    _declined.ops = (*outer, op)
    try:
        return op(*args, **kwargs)
    finally:
        _declined.ops = outer


def _register_torchs_own(registry: Any, cuda_build: bool) -> None:
    """From 2.13 on, the CUDA build has a few in Triton. Those in other languages cannot run."""
    if not cuda_build:
        for value in vars(sys.modules["torch._native.triton_utils"]).values():
            getattr(value, "cache_clear", int)()
        for name in [
            name for name in sys.modules if name.rpartition(".")[0] == "torch._native.ops"
        ]:
            importlib.reload(sys.modules[name])
    languages = {node.dsl_name for graph in registry._graphs.values() for node in graph}
    if others := languages - {"triton"}:
        registry.deregister_op_overrides(disable_dsl_names=sorted(others))
    with warnings.catch_warnings(action="ignore"):
        registry._register_all_overrides()
