"""Leaves Inductor one way to get machine code: `triton.compile`, in this process."""

import sys
from typing import Any

from kbundle.hooks.patching import patch
from kbundle.hooks.watching import after_import

_DEFAULTS = {
    "compile_threads": 1,
    # Inductor pads a matrix product if that timed faster, and padding changes the kernels.
    "shape_padding": False,
}


def set_defaults() -> None:
    # An assignment would hold on this thread only.
    entries = sys.modules["torch._inductor.config"]._config
    for name, value in _DEFAULTS.items():
        entries[name].default = value


def close_other_routes() -> None:
    """These are replaced and not configured, since a program's own options would open them."""
    from torch._inductor.runtime import triton_heuristics
    from torch._inductor.triton_bundler import TritonBundler
    from torch.utils import _triton

    patch(TritonBundler, is_enabled=staticmethod(lambda: False))
    patch(triton_heuristics.StaticTritonCompileResult, can_statically_launch=staticmethod(_never))
    patch(triton_heuristics, check_autotune_cache=lambda configs, *_, **__: (configs, None, {}))
    # It keys the autotune caches, at the price of a run of the assembler.
    patch(_triton, triton_hash_with_backend=lambda: "KBUNDLE")
    after_import("torch._inductor.async_compile", _compile_in_process)


def _compile_in_process() -> None:
    patch(sys.modules["torch._inductor.async_compile"], get_compile_threads=lambda: 1)


def _never(*args: Any, **kwargs: Any) -> None:
    return None
