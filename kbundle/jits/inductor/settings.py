"""Leaves Inductor no way to a captured kernel's machine code but `triton.compile`."""

from typing import Any

from kbundle.hooks.patching import patch


def close_other_routes() -> None:
    """These are replaced and not configured, since a program's own options would open them."""
    from torch._inductor.runtime import triton_heuristics
    from torch._inductor.triton_bundler import TritonBundler
    from torch.utils import _triton

    patch(TritonBundler, is_enabled=staticmethod(lambda: False))
    patch(triton_heuristics, check_autotune_cache=_nothing_cached)
    # It keys the autotune caches, at the price of a run of the assembler.
    patch(_triton, triton_hash_with_backend=lambda: "KBUNDLE")


def _nothing_cached(configs: Any, *args: Any, **kwargs: Any) -> tuple[Any, None, dict[str, Any]]:
    return configs, None, {}
