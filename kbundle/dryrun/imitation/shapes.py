"""What an operator would return, from its meta function. Each distinct call is worked out once."""

import functools
import gc
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

import torch

from kbundle.dryrun.imitation import memory

_META = torch.device("meta")
_CONVOLUTIONS = {
    torch.ops.aten.convolution.default: slice(0, 2),
    torch.ops.aten.convolution_backward.default: slice(1, 3),
}
"""With where the input and the weight are among the arguments."""


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any

    @classmethod
    def of(cls, tensor: Any) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def made_up(self, *, cuda: bool) -> Any:
        steps = zip(self.shape, self.strides, strict=True)
        extent = 1 + sum((size - 1) * stride for size, stride in steps) if all(self.shape) else 0
        storage = memory.made_up_storage(extent * self.dtype.itemsize, cuda=cuda)
        return torch.empty(0, dtype=self.dtype).set_(storage, 0, self.shape, self.strides)


class _Scalar(NamedTuple):
    """Keeps 1, 1.0 and True apart, which are equal and give different dtypes."""

    kind: type
    value: Any


def infer(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result with a `Layout` for each tensor. Raises whatever the meta function does."""
    named = tuple((name, _described(value)) for name, value in kwargs.items())
    return _infer(op, _described(args), named, torch.get_default_dtype())


def layouts_in(result: Any) -> Iterator[Layout]:
    if isinstance(result, Layout):
        yield result
    elif isinstance(result, list | tuple):
        for item in result:
            yield from layouts_in(item)


def made_up(result: Any, *, cuda: bool) -> Any:
    if isinstance(result, Layout):
        return result.made_up(cuda=cuda)
    if isinstance(result, list | tuple):
        return type(result)(made_up(item, cuda=cuda) for item in result)
    return result


@functools.lru_cache(8192)
def _infer(op: Any, args: Any, named: Any, default_dtype: Any) -> Any:
    kwargs = {name: _on_meta(value) for name, value in named}
    if any(argument.name == "device" and argument.kwarg_only for argument in op._schema.arguments):
        kwargs["device"] = _META
    result = op(*(args := _on_meta(args)), **kwargs)
    if op in _CONVOLUTIONS:
        result = _as_cudnn(result, args[_CONVOLUTIONS[op]])
    return _layouts(result)


def cudnn_layout(data: Any, weight: Any) -> Any:
    """Channels-last if the input or the weight is, except in double precision."""
    if data.dtype != torch.float64:
        for layout in map(torch._prims_common.suggest_memory_format, (data, weight)):
            if layout != torch.contiguous_format:
                return layout
    return torch.contiguous_format


def _as_cudnn(result: Any, operands: list[Any]) -> Any:
    """The meta function does not know what cuDNN would answer."""
    if isinstance(result, tuple):
        return tuple(_as_cudnn(item, operands) for item in result)
    if result is None or result.ndim <= 3:
        return result
    return torch.empty_like(result, memory_format=cudnn_layout(*operands))


def _described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return Layout.of(value)
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    if isinstance(value, torch._C.Generator):
        return None
    return _Scalar(type(value), value) if isinstance(value, int | float | complex) else value


def _on_meta(value: Any) -> Any:
    if isinstance(value, Layout):
        return torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device=_META)
    if isinstance(value, _Scalar):
        return value.value
    return list(map(_on_meta, value)) if isinstance(value, tuple) else value


def _layouts(result: Any) -> Any:
    if isinstance(result, torch.Tensor):
        return Layout.of(result)
    if isinstance(result, list | tuple):
        return (list if isinstance(result, list) else tuple)(map(_layouts, result))
    return result


def install() -> None:
    """Spare the meta functions their guard against Dynamo, which imports it and Triton with it."""
    guard = torch._disable_dynamo(install).__code__
    # Some are held only by closures, so no table of torch's lists them all.
    for function in gc.get_objects():
        if type(function) is FunctionType and function.__code__ is guard:
            inner = inspect.getclosurevars(function).nonlocals["fn"]
            if "_prims_common" in inspect.getfile(inner):
                setattr(inner, "__dynamo_disable", inner)
