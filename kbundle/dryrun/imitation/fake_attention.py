"""`scaled_dot_product_attention` on fake "cuda" tensors.

The steps around the chosen kernel, such as padding a mask, end up in Inductor's kernels, and they
differ between versions. So torch's own C++ takes them, and only its question to the GPU is answered
here.
"""

import ctypes
import threading
from functools import partial
from typing import Any

import torch

from kbundle.dryrun.imitation import overrides, tables
from kbundle.dryrun.imitation.attention import Attention, Backend, choose

_OP = torch.ops.aten.scaled_dot_product_attention.default
_library = torch.library.Library("aten", "IMPL")
_this_thread = threading.local()


def _chosen() -> int:
    return int(getattr(_this_thread, "backend", Backend.ERROR))


_c_chosen = ctypes.CFUNCTYPE(ctypes.c_int64)(_chosen)


def install(sm: int) -> None:
    tables.attention_choosers()[tables.CUDA] = ctypes.cast(_c_chosen, ctypes.c_void_p)
    _library.impl(_OP, partial(_attend, sm), "AutogradCUDA", with_keyset=True)


def _attend(
    sm: int,
    keys: Any,
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    args = query, key, value, mask, dropout, is_causal
    if overrides.applies(_OP):
        return _OP.redispatch(keys & torch._C._after_autograd_keyset, *args, **options)
    _this_thread.backend = choose(sm, Attention(*args, options.get("enable_gqa", False)))
    try:
        return _OP._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **options)
    finally:
        del _this_thread.backend
