"""Fake tensors on "cuda", which torch traces with, and the real constants among them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._dynamo.output_graph import OutputGraph
from torch._subclasses import fake_tensor
from torch.fx.experimental import proxy_tensor
from torch.overrides import TorchFunctionMode

from kbundle.dryrun.imitation import layouts, memory, tables
from kbundle.dryrun.imitation.lifting import computing, lifted
from kbundle.dryrun.imitation.placement import is_faking, names_cuda
from kbundle.dryrun.traits import tensors_in
from kbundle.hooks.patching import patch

_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray)
_INDEXING = (torch.Tensor.__getitem__, torch.Tensor.__setitem__)


class _Constants(TorchFunctionMode):  # type: ignore[misc]
    """With no GPU, torch traces `tensor(1.0, device="cuda")` as a copy from the host.

    It does the same with a list that indexes a "cuda" tensor.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FROM_DATA and args and _is_plain(args[0]):
            device = kwargs.get("device")
            if device is not None and names_cuda(device) and is_faking():
                return _constant(func, *args, **kwargs)
        if func in _INDEXING and args[0].is_cuda and is_faking():
            args = (args[0], _with_constants(args[1]), *args[2:])
        return func(*args, **kwargs)


def _constant(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with computing():
        constant = make(*args, **kwargs)
    return torch.ops.aten.lift_fresh.default(constant)


def _with_constants(index: Any) -> Any:
    if type(index) is tuple:
        return tuple(map(_with_constants, index))
    if isinstance(index, list) and index and all(isinstance(item, int) for item in index):
        return _constant(torch.tensor, index, device="cuda")
    return index


def install() -> None:
    # Indexing a tensor switches to its device, and the host's way of doing that does nothing.
    guards = tables.device_guards()
    guards[tables.CUDA] = guards[tables.HOST]
    patch(fake_tensor.FakeTensorMode, avoid_device_init=property(lambda _: True))
    dispatch = fake_tensor.FakeTensorMode._dispatch_impl
    patch(fake_tensor.FakeTensorMode, _dispatch_impl=_keeping_sides(dispatch))
    # The tracer computes with constants of its own, and may move one to "cuda".
    patch(proxy_tensor, unset_fake_temporarily=computing)
    patch(
        torch._C,
        _conv_determine_backend_memory_format=_as_cudnn(
            torch._C._conv_determine_backend_memory_format
        ),
    )
    call_backend = OutputGraph.call_user_compiler

    def call_user_compiler(*args: Any, **kwargs: Any) -> Any:
        with lifted(), _Constants():
            return call_backend(*args, **kwargs)

    patch(OutputGraph, call_user_compiler=call_user_compiler)


def _as_cudnn(layout_of: Callable[..., Any]) -> Callable[..., Any]:
    """Without cuDNN, torch traces a convolution as a fallback that is never channels-last."""

    def layout(data: Any, weight: Any, backend: Any) -> Any:
        on_gpu = data.device.type == "cuda"
        return layouts.cudnn_layout(data, weight) if on_gpu else layout_of(data, weight, backend)

    return layout


def _is_plain(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return all(map(_is_plain, data))
    return isinstance(data, int | float | complex)


def _keeping_sides(dispatch: Callable[..., Any]) -> Callable[..., Any]:
    """torch computes with small constants under `no_dispatch`, which would leave the dry run."""

    def dispatch_impl(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        tensors = tensors_in((*args, *kwargs.values()))
        constants = [getattr(tensor, "constant", tensor) for tensor in tensors]
        if not constants or any(constant is None for constant in constants):
            return dispatch(mode, func, types, args, kwargs)
        with _instead_of_no_dispatch(any(map(memory.is_cuda, constants))):
            return dispatch(mode, func, types, args, kwargs)

    return dispatch_impl


@contextmanager
def _instead_of_no_dispatch(cuda: bool) -> Iterator[None]:
    # torch compiles under one lock, so no other thread sees this.
    before = fake_tensor.no_dispatch
    fake_tensor.no_dispatch = computing if cuda else before
    try:
        yield
    finally:
        fake_tensor.no_dispatch = before
