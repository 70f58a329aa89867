"""Computes on the host what torch implements only for CUDA.

Each function takes the arguments of the operator that it replaces.
"""

from collections.abc import Callable
from typing import Any

import torch

_CELLS = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)


def _softmax(function: Callable[..., Any]) -> Callable[..., Any]:
    def softmax(x: Any, dim: int, to_float: bool, out: Any = None) -> Any:
        result = function(x, dim, torch.float32 if to_float else None)
        return result if out is None else out.copy_(result)

    return softmax


def _histc(x: Any, *args: Any, out: Any = None) -> Any:
    counts = torch.histc(x if x.is_floating_point() else x.double(), *args)
    return counts if out is None else out.copy_(counts)


def _batch_norm_backward(x: Any, grad: Any, *rest: Any) -> Any:
    *statistics, epsilon, _reserve = rest
    return torch.ops.aten.native_batch_norm_backward(
        grad, x, *statistics, True, epsilon, [True] * 3
    )


def _recur(x: Any, weights: Any, per_layer: int, _flat: Any, h: Any, c: Any, *rest: Any) -> Any:
    cell, _, _, layers, batch_first, dropout, train, both_ways, batch_sizes, _ = rest
    state = h if c is None else (h, c)
    options = weights, per_layer >= 4, layers, dropout, train, both_ways
    if batch_sizes:
        return _CELLS[cell](x, torch.tensor(batch_sizes, device="cpu"), state, *options)
    return _CELLS[cell](x, state, *options, batch_first)


EQUIVALENTS: dict[str, Callable[..., Any]] = {
    "_softmax": _softmax(torch.softmax),
    "_log_softmax": _softmax(torch.log_softmax),
    "histc": _histc,
    "cudnn_batch_norm": torch.native_batch_norm,
    "cudnn_batch_norm_backward": _batch_norm_backward,
    "_cudnn_rnn": _recur,
}
