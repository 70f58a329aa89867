"""Python kernels that take over torch's own operators on CUDA. They may launch Triton kernels."""

import functools
import importlib
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch

from kbundle.dryrun.traits import has_python_body


class _Running(threading.local):
    ops: tuple[Any, ...] = ()


_running = _Running()


def install(*, cuda_build: bool) -> None:
    library = torch.library.Library
    library.impl, library._destroy = _forgetting(library.impl), _forgetting(library._destroy)
    # An override hands the calls that it does not want to the kernel that it replaced.
    get_kernel = torch.library.get_kernel
    torch.library.get_kernel = lambda op, key: (
        SimpleNamespace(call_boxed=_call_replaced) if "CUDA" in str(key) else get_kernel(op, key)
    )
    if registry := sys.modules.get("torch._native.registry"):
        _register_torchs_own(registry, cuda_build)


def applies(op: Any) -> bool:
    return _is_overridden(op) and op not in _running.ops


@contextmanager
def running(op: Any) -> Iterator[None]:
    outer = _running.ops
    _running.ops = (*outer, op)
    try:
        yield
    finally:
        _running.ops = outer


@functools.cache
def _is_overridden(op: Any) -> bool:
    return has_python_body(op, "CUDA", generic=False)


def _forgetting(change: Callable[..., Any], forget: Any = _is_overridden.cache_clear) -> Any:
    @functools.wraps(change)
    def changed(*args: Any, **kwargs: Any) -> Any:
        forget()
        return change(*args, **kwargs)

    return changed


def _call_replaced(keys: Any, *args: Any, **kwargs: Any) -> Any:
    return _running.ops[-1](*args, **kwargs)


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
