"""The adapter for TileLang. It routes TileLang's compiler and autotuner to `Answers`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # A worker imports this package too.
    from kbundle.providers.captured.answers import Answers

NAME = "tilelang"
"""This JIT's key in `hooks/table.py`."""
_BY_NVCC = (
    "What TileLang builds with nvcc ships, but production still lowers each kernel, and needs a C "
    "compiler"
)


def install(answers: "Answers", cache: str | None) -> None:
    from kbundle.jits.tilelang import autotuning, compiling, lowering

    lowering.install()
    compiling.install(answers)
    autotuning.install(answers)


def step_aside(tell: Callable[[str, str], None]) -> None:
    """Handle a release that cannot be captured: `tell` of each compile.

    What such a release builds with nvcc still ships, because it runs kbundle's stand-in for nvcc.
    """
    from tilelang import JITKernel

    from kbundle.hooks.patching import patch

    stock = JITKernel._compile_and_create_adapter

    def compile(*args: Any, **kwargs: Any) -> Any:
        tell("TileLang's kernels", _BY_NVCC)
        return stock(*args, **kwargs)

    patch(JITKernel, _compile_and_create_adapter=compile)
