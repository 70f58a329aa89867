"""Stops a dry run where Inductor must time something that is no decision. No time is made up."""

from collections.abc import Callable
from functools import reduce, wraps
from typing import Any

from torch._inductor import compile_fx, config
from torch._inductor.runtime.benchmarking import benchmarker

from kbundle.dryrun.errors import is_compiling, refuse
from kbundle.hooks.patching import patch

_REFUSED = {
    "triton.multi_kernel": "which chooses kernels by timing them",
    "freezing": "which computes with the weights as it compiles",
    "cpp_wrapper": "which launches kernels from C++",
}


def install() -> None:
    patch(compile_fx, _compile_fx_inner=_checking_options(compile_fx._compile_fx_inner))
    for name in ("benchmark", "benchmark_gpu"):
        patch(benchmarker, **{name: _not_while_compiling(getattr(benchmarker, name))})


def _checking_options(compile_graph: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(compile_graph)
    def checked(*args: Any, **kwargs: Any) -> Any:
        for option, reason in _REFUSED.items():
            if reduce(getattr, option.split("."), config):
                refuse(f"compile with Inductor's `{option}`, {reason}")
        return compile_graph(*args, **kwargs)

    return checked


def _not_while_compiling(benchmark: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            refuse("let Inductor choose between kernels by timing them as it compiles")
        return benchmark(*args, **kwargs)

    return guarded
