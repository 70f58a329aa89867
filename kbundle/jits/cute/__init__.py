"""The adapter for CuTe DSL. It routes the steps between tracing and launching to `Answers`."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # A worker imports this package too.
    from kbundle.providers.captured.answers import Answers

NAME = "cute"
"""This JIT's key in `hooks/table.py`."""
_FFI = "cutlass.cutlass_dsl.tvm_ffi_provider"
"""CuTe DSL's module for TVM FFI, which is imported only if a program uses that option."""


def install(answers: "Answers", cache: str | None) -> None:
    from kbundle.hooks.watching import after_import
    from kbundle.jits.cute import compiling, launching, releases, shortcuts

    releases.install()
    compiling.install(answers, is_replay=cache is not None)
    for hook in launching.HOOKS:
        hook()
    shortcuts.install(answers)
    for hook in (launching.install_ffi, shortcuts.install_ffi):
        after_import(_FFI, partial(_if_possible, hook))


def step_aside(tell: Callable[[str], None]) -> None:
    """Handle a release that cannot be captured: `tell` of each kernel, and drop dry launches."""
    from cutlass.cutlass_dsl.cutlass import CutlassBaseDSL

    from kbundle.hooks.patching import patch
    from kbundle.hooks.watching import after_import
    from kbundle.jits.cute import launching
    from kbundle.jits.cute.names import kernel_name
    from kbundle.runtime.devices.current import is_dry_run

    stock = CutlassBaseDSL.compile_and_cache

    def compile_and_cache(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not getattr(self, "num_kernels", True):
            return stock(self, *args, **kwargs)
        body = kwargs.get("funcBody")
        tell(kernel_name(body, kwargs.get("full_args", ())) if body else "CuTe DSL's kernels")
        function = stock(self, *args, **kwargs)
        with suppress(AttributeError):
            launching.watched(function, None, None)
        return function

    patch(CutlassBaseDSL, compile_and_cache=compile_and_cache)
    if is_dry_run():
        for hook in launching.HOOKS:
            _if_possible(hook)
        after_import(_FFI, partial(_if_possible, launching.install_ffi))


def _if_possible(hook: Callable[[], None]) -> None:
    """Install a hook, unless the release lacks a name that it needs.

    A missing name must not fail the program's import. `kbundle doctor` lists it.
    """
    from kbundle.hooks.patching import all_or_none
    from kbundle.hooks.versions import UnsupportedError

    with suppress(UnsupportedError), all_or_none():
        hook()
