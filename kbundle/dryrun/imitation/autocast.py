"""CUDA's autocast, which torch applies only to tensors that are really there.

The lists are those of `ATen/autocast_mode.h`. torch's own registry says which overloads they cover.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from kbundle.dryrun.imitation.placement import is_faking, placed
from kbundle.dryrun.traits import tensors_in

LOWER_PRECISION = """
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d
    convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm
    chain_matmul linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell
    rnn_tanh_cell rnn_relu_cell _scaled_dot_product_flash_attention scaled_dot_product_attention
"""
FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow softplus
    layer_norm native_layer_norm rms_norm group_norm frobenius_norm nuclear_norm cosine_similarity
    poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss
    smooth_l1_loss huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm
    logsumexp upsample_nearest1d _upsample_nearest_exact1d upsample_nearest2d
    _upsample_nearest_exact2d upsample_nearest3d _upsample_nearest_exact3d upsample_linear1d
    upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d
    _upsample_bicubic2d_aa norm
"""
FLOAT32_UNLESS_TOLD = """
    prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm sum
"""
WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add
"""

Rule = Callable[[Any, dict[str, Any]], Any]
"""From a call's arguments, the dtype to cast them to, or None."""

_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCUDA)
_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    rules: dict[str, Rule] = {
        LOWER_PRECISION: lambda args, kwargs: torch.get_autocast_dtype("cuda"),
        FLOAT32: lambda args, kwargs: torch.float32,
        FLOAT32_UNLESS_TOLD: _float32_unless_told,
        WIDEST: _widest,
    }
    by_name = {f"aten::{name}": rule for names, rule in rules.items() for name in names.split()}
    with warnings.catch_warnings(action="ignore"):
        for full_name in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA"):
            name, _, overload = full_name.partition(".")
            if rule := by_name.get(name):
                packet = getattr(torch.ops.aten, name.removeprefix("aten::"))
                op = getattr(packet, overload or "default")
                stock = torch.library.get_kernel(op, "AutocastCUDA")
                kernel = functools.partial(_run, op, rule, stock)
                _library.impl(op, kernel, "AutocastCUDA", with_keyset=True, allow_override=True)


def as_the_caller_had_it() -> Any:
    """A context. torch turns autocast off below a mode, where an operator's body would have it."""
    with torch.overrides.enable_reentrant_dispatch():
        enabled = torch.is_autocast_enabled("cuda")
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutocastCUDA, not enabled)


def _run(op: Any, rule: Rule, stock: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    if is_faking():
        return stock.call_boxed(keys, *args, **kwargs)
    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_KEY):
        if (dtype := rule(args, kwargs)) is not None:
            args = _cast(args, dtype)
        return op(*args, **kwargs)


def _is_eligible(value: Any) -> bool:
    return bool(
        isinstance(value, torch.Tensor)
        and value.is_cuda
        and value.is_floating_point()
        and value.dtype != torch.float64
    )


def _cast(value: Any, dtype: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_cast(item, dtype) for item in value]
    return placed(True, torch._C.TensorBase.to, value, dtype) if _is_eligible(value) else value


def _float32_unless_told(args: Any, kwargs: dict[str, Any]) -> Any:
    told = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    return None if told else torch.float32


def _widest(args: Any, kwargs: dict[str, Any]) -> Any:
    dtypes = {tensor.dtype for tensor in tensors_in(args) if _is_eligible(tensor)}
    return torch.float32 if torch.float32 in dtypes else None
