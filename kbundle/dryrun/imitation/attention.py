"""Chooses the kernel that CUDA would for `scaled_dot_product_attention`.

Each lays out its result and its gradients in its own way, and strides choose candidates.
"""

from dataclasses import dataclass
from typing import Any

import torch

from kbundle.hooks.patching import patch

Backend = torch._C._SDPBackend

_aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_PREFERS_CUDNN = (90, 100, 103)
_CUDNN_ROUNDS_DROPOUT = torch.__version__ >= (2, 12)
"""cuDNN drops in sixteenths, and these releases keep any other rate from it."""


@dataclass(frozen=True)
class Attention:
    """The fields of `torch.backends.cuda.SDPAParams`."""

    query: Any
    key: Any
    value: Any
    attn_mask: Any
    dropout: float
    is_causal: bool
    enable_gqa: bool


def install(sm: int) -> None:
    cuda = torch.backends.cuda
    patch(cuda, is_flash_attention_available=lambda: True)
    patch(cuda, can_use_flash_attention=lambda params, debug=False: _flash_fits(sm, params))
    patch(cuda, can_use_efficient_attention=lambda params, debug=False: _efficient_fits(sm, params))
    patch(cuda, can_use_cudnn_attention=lambda params, debug=False: _cudnn_fits(sm, params))


def attend(
    sm: int,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    inputs = (query, key, value)
    if len({tensor.dtype for tensor in inputs}) > 1:
        return NotImplemented
    call = Attention(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
    mask = _additive(attn_mask, query)
    training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    backend = choose(sm, call)
    if backend == Backend.CUDNN_ATTENTION:
        fused = _aten._scaled_dot_product_cudnn_attention
    elif backend == Backend.FLASH_ATTENTION:
        width = query.size(-1)
        if padding := -width % 8:
            query, key, value = (_aten.constant_pad_nd(x, (0, padding)) for x in inputs)
        out = _aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal)[0]
        return out[..., :width] if padding else out
    elif backend == Backend.EFFICIENT_ATTENTION:
        fused = _aten._scaled_dot_product_efficient_attention
    elif backend == Backend.MATH:
        return _aten._scaled_dot_product_attention_math(
            *inputs, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    else:
        raise RuntimeError("No available kernel. Aborting execution.")
    if mask is not None:
        mask = mask.expand(*query.shape[:3], key.size(2))
    return fused(*inputs, mask, training, dropout_p, is_causal, scale=scale)[0]


def choose(sm: int, call: Attention) -> Any:
    flash, efficient = _flash_fits(sm, call), _efficient_fits(sm, call)
    math = torch.backends.cuda.math_sdp_enabled()
    if _cudnn_fits(sm, call) and (sm in _PREFERS_CUDNN or not (flash or efficient or math)):
        return Backend.CUDNN_ATTENTION
    if flash or efficient:
        return Backend.FLASH_ATTENTION if flash else Backend.EFFICIENT_ATTENTION
    return Backend.MATH if math else Backend.ERROR


def _additive(mask: Any, query: Any) -> Any:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, float("-inf"))


def _fusable(call: Attention, *, grouped: bool) -> bool:
    inputs = (call.query, call.key, call.value)
    return (
        all(x.ndim == 4 and x.numel() and x.stride(-1) == 1 for x in inputs)
        and all(x.size(0) == call.query.size(0) for x in inputs)
        and ((grouped and call.enable_gqa) or all(x.size(1) == call.query.size(1) for x in inputs))
    )


def _flash_fits(sm: int, call: Attention) -> bool:
    query, key, value = call.query, call.key, call.value
    return bool(
        torch.backends.cuda.flash_sdp_enabled()
        and sm >= 80
        and _fusable(call, grouped=True)
        and query.dtype in _HALVES
        and call.attn_mask is None
        and query.size(-1) == key.size(-1) == value.size(-1) <= 256
        and (not call.is_causal or query.size(2) == key.size(2))
    )


def _efficient_fits(sm: int, call: Attention) -> bool:
    dtype = call.query.dtype
    return bool(
        torch.backends.cuda.mem_efficient_sdp_enabled()
        and _fusable(call, grouped=False)
        and (dtype in (torch.float16, torch.float32) or (dtype == torch.bfloat16 and sm >= 80))
        and all(x.size(-1) * dtype.itemsize % 16 == 0 for x in (call.query, call.value))
    )


def _cudnn_fits(sm: int, call: Attention) -> bool:
    widest = 256 if sm == 90 else 128
    return bool(
        torch.backends.cuda.cudnn_sdp_enabled()
        and sm >= 80
        and _fusable(call, grouped=True)
        and call.query.dtype in _HALVES
        and call.key.size(2) > 1
        and not (call.dropout and call.query.size(2) == 1)
        and not (_CUDNN_ROUNDS_DROPOUT and call.dropout * 16 % 1)
        and all(x.size(-1) % 8 == 0 and x.size(-1) <= widest for x in (call.query, call.value))
        and (call.attn_mask is None or not call.attn_mask.requires_grad)
    )
