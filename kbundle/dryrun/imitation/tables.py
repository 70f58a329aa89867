"""Tables in torch's C++ that hold something for each type of device, and have no Python name."""

import ctypes
from pathlib import Path
from typing import Any

import torch

HOST, CUDA = 0, 1


def device_guards() -> Any:
    """What switches devices and streams."""
    return _table("libc10.so", "_ZN3c104impl26device_guard_impl_registryE")


def attention_choosers() -> Any:
    """What chooses a kernel for `scaled_dot_product_attention`."""
    return _table("libtorch_cpu.so", "_ZN2at6native22_fused_sdp_choice_stubE")


def _table(library: str, symbol: str) -> Any:
    loaded = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / library))
    return (ctypes.c_void_p * (CUDA + 1)).in_dll(loaded, symbol)


MAY_LACK = (
    *(() if torch.backends.cuda.is_built() else ("_cuda_*", "_host_*")),
    *("_accelerator_emptyHostCache", "_accelerator_getDefaultGenerator"),
    *("_cuda_cudaCachingAllocator_is_enabled", "_cuda_getCurrentSolverHandle"),
)
"""The functions of `torch._C` that the CPU build lacks, or that older releases do."""
