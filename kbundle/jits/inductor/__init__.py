"""The adapter for `torch.compile`. It brings the kernels that Inductor generates to `Answers`.

Importing this package imports no part of torch. Each hook waits for the module that it changes.
A release that is newer than the tested ones is tried, as long as it has every name that is needed.
"""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module

from kbundle.hooks.patching import all_or_none, patch, require
from kbundle.hooks.table import JITS
from kbundle.hooks.versions import UnsupportedError, require_supported
from kbundle.hooks.watching import after_import
from kbundle.jits.inductor import settings
from kbundle.providers.captured.answers import Answers, CaptureProblem
from kbundle.runtime.devices.current import is_dry_run
from kbundle.system.frames import calling_line

_RUNTIME = "torch._inductor.runtime.triton_heuristics"
_NEEDED = (
    *(
        f"{_RUNTIME}:CachingAutotuner.{name}"
        for name in ("precompile", "run", "_precompile_config", "clone_args", "reset_to_zero_args")
    ),
    f"{_RUNTIME}:StaticTritonCompileResult",
    "torch._inductor.runtime.hints:HeuristicType.TEMPLATE",
    "torch._inductor.triton_bundler:TritonBundler",
)
"""The names that the adapter reads or calls. `patch` checks the names that it replaces."""
_LATER = (
    ("_inductor.async_compile", "pool:install"),
    ("_inductor.compile_fx", "graphs:install"),
    ("_inductor.compile_fx", "hints:install"),
    ("_dynamo.backends.distributed", "pieces:install"),
    ("_inductor.fx_passes.pad_mm", "decisions:install_padding"),
    ("_inductor.select_algorithm", "decisions:install_templates"),
    ("_inductor.codegen.triton", "decisions:install_fusion"),
)
_waiting: list[Callable[[], None]] = []


def install(answers: Answers, cache: str | None) -> None:
    after_import("torch._dynamo.trace_rules", _hide_from_dynamo)
    after_import(_RUNTIME, partial(_in_turn, _install_runtime, answers))
    for module, hook in _LATER:
        after_import(f"torch.{module}", partial(_in_turn, _install_later, answers, hook))
    if is_dry_run():
        after_import("torch._inductor.compile_fx", _refuse_timing)


def _in_turn(hook: Callable[..., None], *args: object) -> None:
    """Run a hook, after any hook that is already running.

    One hook's imports may set off another, which would import the same half-run module of ours.
    """
    _waiting.append(partial(hook, *args))
    is_outermost = len(_waiting) == 1
    while is_outermost and _waiting:
        try:
            _waiting[0]()
        finally:
            del _waiting[0]


def _hide_from_dynamo() -> None:
    """Keep Dynamo from compiling the code that serves a launch between two graphs."""
    rules = sys.modules["torch._dynamo.trace_rules"]
    with suppress(AttributeError):
        rules.SKIP_DIRS.append(os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep)
        rules._recompile_re()


def _refuse_timing() -> None:
    from kbundle.jits.inductor import timing

    timing.install()


def _install_runtime(answers: Answers) -> None:
    try:
        with all_or_none():
            require_supported(JITS["inductor"])
            require(*_NEEDED)
            from kbundle.jits.inductor import autotuning, launching, sources

            settings.close_other_routes()
            autotuning.install(answers)
            launching.install()
            sources.install()
    except UnsupportedError as error:
        _refuse(answers, f"for torch.compile, {error}")


def _install_later(answers: Answers, hook: str) -> None:
    """Install one of the hooks that need more of Inductor than its runtime."""
    module, _, function = hook.partition(":")
    with suppress(UnsupportedError):
        require_supported(JITS["inductor"])
        try:
            with all_or_none():
                getattr(import_module(f"{__name__}.{module}"), function)(answers)
        except UnsupportedError as error:
            after_import(_RUNTIME, partial(_refuse, answers, f"for torch.compile, {error}"))


def _refuse(answers: Answers, cause: str) -> None:
    """Report an unsupported torch at the first kernel. Many programs import Inductor in vain."""
    construct = (autotuner := sys.modules[_RUNTIME].CachingAutotuner).__init__

    def report(*args: object, **kwargs: object) -> None:
        if not answers.skips("inductor.*"):
            problem = CaptureProblem("inductor.*", *calling_line(), cause, final=True)
            answers.cannot_capture("triton", problem)
        construct(*args, **kwargs)

    patch(autotuner, __init__=report)
