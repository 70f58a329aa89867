"""Sees each call of torch from Python, and turns a request for "cuda" into one for the host."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext, _device_constructors

from kbundle.dryrun.imitation import memory, tensors
from kbundle.dryrun.imitation.placement import (
    CUDA,
    HOST,
    is_faking,
    names_cuda,
    parse_device,
    placed,
)
from kbundle.dryrun.imitation.threads import seeing_calls
from kbundle.dryrun.traits import tensors_in
from kbundle.hooks.patching import patch

_FROM_DATA = {torch.tensor: 0, torch.as_tensor: 0, torch.asarray: 0, torch.Tensor.new_tensor: 1}
"""These fill a tensor without calling an operator. The number is the position of the data."""
_PARSERS = (torch.device, torch._C._nn._parse_to)


class CallMode(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") == "__get__" or func in tensors.REPLACED:
            return func(*args, **kwargs)
        if func in _PARSERS:
            return _parse(func, args, kwargs)
        if is_faking():
            return func(*args, **kwargs)
        device = kwargs.get("device")
        if device is None and func in _device_constructors():
            device = _default_device()
        if device is None:
            cuda = any(map(memory.is_cuda, tensors_in((*args, *kwargs.values()))))
        elif (cuda := names_cuda(device)) and not _is_python_or_custom(func):
            kwargs = {**kwargs, "device": HOST}
        if pinned := kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        if func in _FROM_DATA:
            result = _from_data(func, args, kwargs, cuda)
        else:
            result = placed(cuda, func, *args, **kwargs)
        if pinned:
            memory.ensure_block(result).pinned = True
        return result


def install() -> None:
    run_backward = torch.autograd.graph._engine_run_backward

    def run_backward_in_dry_run(*args: Any, **kwargs: Any) -> Any:
        with seeing_calls():
            return placed(None, run_backward, *args, **kwargs)

    patch(torch.autograd, _engine_run_backward=run_backward_in_dry_run)
    patch(torch._C, _group_tensors_by_device_and_dtype=_group_by_device_and_dtype)


def _is_python_or_custom(func: Any) -> bool:
    """Whether the function's body is one that must see the device that it was given."""
    name = getattr(func, "_qualified_op_name", None) or getattr(func, "_name", "aten::")
    return hasattr(func, "__code__") or not name.startswith("aten::")


def _default_device() -> Any:
    """torch keeps it in a mode at the bottom of the stack, which would act after this one."""
    if torch._C._len_torch_function_stack():
        bottom = torch._C._get_function_stack_at(0)
        if isinstance(bottom, DeviceContext):
            return bottom.device
    return None


def _parse(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if args and type(args[0]) is int:
        args = (parse_device(args[0]), *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs = {**kwargs, "device": parse_device(kwargs["device"])}
    parsed = func(*args, **kwargs)
    return (CUDA, *parsed[1:]) if any(map(memory.is_cuda, tensors_in(args))) else parsed


def _from_data(func: Callable[..., Any], args: Any, kwargs: dict[str, Any], cuda: bool) -> Any:
    given = [*args[_FROM_DATA[func] :], *kwargs.values()]
    if func is torch.Tensor.new_tensor and kwargs.get("device") is None:
        cuda = memory.is_cuda(args[0])
    if any(isinstance(value, torch.Tensor) for value in given):
        source = next(tensors_in(given))
        result = placed(memory.is_cuda(source), func, *args, **kwargs)
    else:
        for element in tensors_in(given):
            memory.read(element, f"`{func.__name__}`")
        cuda = cuda and (kwargs.get("device") is not None or func is torch.Tensor.new_tensor)
        result = placed(False, func, *args, **kwargs)
    if result.is_meta or memory.is_cuda(result) == cuda:
        return result
    if result.is_leaf and kwargs.get("requires_grad"):
        return result.detach().to(CUDA if cuda else HOST).requires_grad_()
    return result.to(CUDA if cuda else HOST)


def _group_by_device_and_dtype(lists: list[list[Any]], with_indices: bool) -> dict[Any, Any]:
    """Optimisers take a group's device from its key, where torch's own would put "cpu"."""
    groups: dict[Any, tuple[list[list[Any]], list[int]]] = {}
    for index, first in enumerate(lists[0]):
        members, indices = groups.setdefault((first.device, first.dtype), ([[] for _ in lists], []))
        for member, whole in zip(members, lists, strict=True):
            member.extend(whole[index : index + 1])
        if with_indices:
            indices.append(index)
    return groups
