"""`torch.compile`, with the kernels that Inductor generates answered by a `Provider`.

Importing this package imports no part of torch. Each hook waits for the module that it changes.
A release that is newer than the tested ones is tried, as long as it has every name in `_NEEDED`.
"""

import os
import sys
from contextlib import suppress
from functools import partial

from kbundle.capture.provider import Obstacle, Provider
from kbundle.hooks.patching import NameGoneError, patch, require
from kbundle.hooks.versions import TORCH
from kbundle.hooks.watching import after_import
from kbundle.runtime.devices.current import reachable
from kbundle.system.frames import calling_line

_RUNTIME = "torch._inductor.runtime.triton_heuristics"
_NEEDED = (
    *(
        f"{_RUNTIME}:CachingAutotuner.{name}"
        for name in ("precompile", "run", "_precompile_config", "clone_args", "reset_to_zero_args")
    ),
    f"{_RUNTIME}:StaticTritonCompileResult.can_statically_launch",
    f"{_RUNTIME}:check_autotune_cache",
    "torch._inductor.runtime.hints:HeuristicType.TEMPLATE",
    "torch._inductor.triton_bundler:TritonBundler.is_enabled",
    "torch.utils._triton:triton_hash_with_backend",
)


def install(provider: Provider) -> None:
    """Call this once, after Triton's compiler has been replaced."""
    after_import("torch._dynamo.trace_rules", _hide_from_dynamo)
    after_import("torch._inductor.config", _set_defaults)
    after_import(_RUNTIME, partial(_install_runtime, provider))
    if reachable(None):
        after_import("torch._inductor.compile_fx", _refuse_timing)


def _is_too_old() -> bool:
    return TORCH.is_too_old(sys.modules["torch"].__version__)


def _hide_from_dynamo() -> None:
    """Between two graphs, Dynamo would try to compile the code that serves a launch."""
    rules = sys.modules["torch._dynamo.trace_rules"]
    with suppress(AttributeError):
        rules.SKIP_DIRS.append(os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep)
        rules._recompile_re()


def _set_defaults() -> None:
    if not _is_too_old():
        from kbundle.capture.inductor import settings

        settings.set_defaults()


def _refuse_timing() -> None:
    from kbundle.capture.inductor import timing

    timing.install()


def _problem() -> str | None:
    version = sys.modules["torch"].__version__
    try:
        require(*_NEEDED)
    except NameGoneError as error:
        return f"torch {version} has no {error.name.replace(':', '.')}"
    return f"this is torch {version}" if _is_too_old() else None


def _install_runtime(provider: Provider) -> None:
    if problem := _problem():
        _refuse(provider, problem)
        return
    from kbundle.capture.inductor import autotuning, settings

    settings.close_other_routes()
    autotuning.install(provider)


def _refuse(provider: Provider, problem: str) -> None:
    """At the first kernel, since many programs import Inductor and never use it."""
    cause = f"{problem}, and kbundle supports torch.compile in {TORCH}. Install one of those."

    def report(*args: object, **kwargs: object) -> None:
        if not provider.skips("inductor.*"):
            provider.cannot_capture(Obstacle("inductor.*", *calling_line(), cause, final=True))
        construct(*args, **kwargs)

    construct = patch(sys.modules[_RUNTIME].CachingAutotuner, "__init__", report)
