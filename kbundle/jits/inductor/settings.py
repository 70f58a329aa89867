"""Leaves Inductor no way to a captured kernel's machine code but `triton.compile`."""

from typing import Any

from kbundle.hooks.patching import patch


def close_other_routes() -> None:
    """Turn off Inductor's caches of cubins and of autotuning results.

    They are replaced and not configured, since a program's own options would turn them on again.
    """
    from torch._inductor.runtime import triton_heuristics
    from torch._inductor.triton_bundler import TritonBundler
    from torch.utils import _triton

    patch(TritonBundler, is_enabled=staticmethod(lambda: False))
    patch(triton_heuristics, check_autotune_cache=_nothing_cached)
    # This only keys the autotune caches, and computing it runs the assembler.
    patch(_triton, triton_hash_with_backend=lambda: "KBUNDLE")


def _nothing_cached(configs: Any, *args: Any, **kwargs: Any) -> tuple[Any, None, dict[str, Any]]:
    return configs, None, {}
