"""Runs the bodies of custom ops that a dry run calls with meta or fake tensors.

torch would run only the op's shape function, and its launches would be missing from the trace.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from types import ModuleType
from typing import Any

import torch
from torch._library import custom_ops, fake_impl, simple_registry
from torch.utils._pytree import tree_leaves

from kbundle.hooks.patching import patch
from kbundle.model.errors import DryRunError, Error
from kbundle.runtime.launch.torch_op import NAMESPACE, is_tracing
from kbundle.system.frames import calling_line

_in_progress = threading.local()


def install() -> None:
    """Patch torch so that a custom op's body runs along with its shape function.

    This covers ops that have a fake function, and ops that are given a Meta kernel from now on.
    """
    call_fake, register = fake_impl.Kernel.__call__, torch.library.Library.impl

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        shapes = _with_body(_owner(self), lambda *a, **k: call_fake(self, *a, **k), self.func)
        return shapes(*args, **kwargs)

    @wraps(register)
    def impl(self: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> Any:
        if isinstance(op_name, str) and (dispatch_key or self.dispatch_key) == "Meta":
            fn = _with_body(op_name if "::" in op_name else f"{self.ns}::{op_name}", fn, fn)
        return register(self, op_name, fn, dispatch_key, **options)

    patch(fake_impl.Kernel, __call__=call)
    patch(torch.library.Library, impl=impl)
    _run_meta_graphs_eagerly(torch._TorchCompileInductorWrapper)


def _run_meta_graphs_eagerly(backend: Any) -> None:
    """Run graphs that have meta tensors uncompiled, because Inductor drops every op on them."""
    compile_graph = backend.__call__

    def call(self: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        values = tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes])
        if any(isinstance(x, torch.Tensor) and x.device.type == "meta" for x in values):
            return graph.forward
        return compile_graph(self, graph, *args, **kwargs)

    patch(backend, __call__=call)


def _owner(kernel: Any) -> str:
    if not hasattr(kernel, "kbundle_op"):
        entries = simple_registry.singleton._data.items()
        owners = (name for name, entry in entries if entry.fake_impl.kernel is kernel)
        kernel.kbundle_op = next(owners, "")
    return str(kernel.kbundle_op)


def _with_body(name: str, shapes: Callable[..., Any], origin: Any) -> Callable[..., Any]:
    origin = getattr(custom_ops.OPDEFS.get(name), "_init_fn", origin)
    package = (getattr(origin, "__module__", None) or "__main__").partition(".")[0]
    if not name or name.startswith(f"{NAMESPACE}::") or package == "torch":
        return shapes

    def shapes_and_body(*args: Any, **kwargs: Any) -> Any:
        running = vars(_in_progress).setdefault("ops", set())
        if name in running or is_tracing(tree_leaves((args, kwargs))) or not _may_launch(package):
            return shapes(*args, **kwargs)
        running.add(name)
        try:
            _run_body(name, args, kwargs)
            return shapes(*args, **kwargs)
        finally:
            running.remove(name)

    return shapes_and_body


def _run_body(name: str, args: Any, kwargs: Any) -> None:
    op = torch._library.utils.lookup_op(name)
    keys = ("CUDA", "CompositeExplicitAutograd")
    if not any(torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in keys):
        return
    try:
        cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
        op._handle.redispatch_boxed(cuda, *args, **kwargs)
    except Error:
        raise
    except Exception as error:
        file, line = calling_line()
        raise DryRunError(
            f"{file}:{line}: the custom op {name} may launch kernels, and its body fails on meta "
            f"tensors ({type(error).__name__}: {error}).",
            "Skip that step if `kbundle.is_dry_run()`, or run `kbundle replay --on-device`.",
        ) from error


def _may_launch(package: str) -> bool:
    """Whether a package's custom ops may launch kbundle's kernels.

    An installed package that does not refer to kbundle cannot, and does not expect its ops' bodies
    to be called with meta tensors.
    """
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] == package]
    files = [vars(module).get("__file__") or "" for module in modules if module]
    if not any("site-packages" in file or "dist-packages" in file for file in files):
        return True
    return any(_is_ours(value) for module in modules if module for value in vars(module).values())


def _is_ours(value: Any) -> bool:
    with suppress(AttributeError):
        owner = value if type(value) is type(_is_ours) else type(value)
        name = value.__name__ if type(value) is ModuleType else owner.__module__
        return bool(name.partition(".")[0] == "kbundle")
    return False
