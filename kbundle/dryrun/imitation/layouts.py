"""The shapes and strides of made-up results."""

import functools
import gc
import inspect
from types import FunctionType
from typing import Any

import torch

from kbundle.dryrun import shapes
from kbundle.dryrun.imitation import memory
from kbundle.dryrun.shapes import Layout

_CONVOLUTIONS = {
    torch.ops.aten.convolution.default: slice(0, 2),
    torch.ops.aten.convolution_backward.default: slice(1, 3),
}
"""With where the input and the weight are among the arguments."""


def infer(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """As `shapes.infer`, whose meta functions do not know what cuDNN would answer."""
    result = shapes.infer(op, args, kwargs)
    if op not in _CONVOLUTIONS:
        return result
    operands = [Layout.of(tensor).empty("meta") for tensor in args[_CONVOLUTIONS[op]]]
    return shapes.filled(result, functools.partial(_in_format, cudnn_layout(*operands)))


def made_up(result: Any, *, cuda: bool) -> Any:
    def make(layout: Layout) -> Any:
        storage = memory.made_up_storage(layout.extent * layout.dtype.itemsize, cuda=cuda)
        return torch.empty(0, dtype=layout.dtype).set_(storage, 0, layout.shape, layout.strides)

    return shapes.filled(result, make)


def cudnn_layout(data: Any, weight: Any) -> Any:
    """Channels-last if the input or the weight is, except in double precision."""
    if data.dtype != torch.float64:
        for layout in map(torch._prims_common.suggest_memory_format, (data, weight)):
            if layout != torch.contiguous_format:
                return layout
    return torch.contiguous_format


def _in_format(memory_format: Any, layout: Layout) -> Layout:
    if len(layout.shape) <= 3:
        return layout
    return Layout.of(torch.empty_like(layout.empty("meta"), memory_format=memory_format))


def install() -> None:
    """Spare the meta functions their guard against Dynamo, which imports it and Triton with it."""
    guard = torch._disable_dynamo(install).__code__
    # Some are held only by closures, so no table of torch's lists them all.
    for function in gc.get_objects():
        if type(function) is FunctionType and function.__code__ is guard:
            inner = inspect.getclosurevars(function).nonlocals["fn"]
            if "_prims_common" in inspect.getfile(inner):
                setattr(inner, "__dynamo_disable", inner)
