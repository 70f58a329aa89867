"""Takes the place of `triton.compile`, through which every kernel gets its code."""

import importlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import triton
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from kbundle.capture.provider import Obstacle, Provider
from kbundle.capture.triton.describing import (
    Described,
    Uncapturable,
    describe,
    front_end_digest,
    kernel_name,
)
from kbundle.capture.triton.driver import active_device, is_active_target
from kbundle.capture.triton.kernels import Kernel
from kbundle.model.requests import CapturedRequest
from kbundle.runtime.devices.current import reachable
from kbundle.system.frames import calling_line

_compiler: Any = importlib.import_module("triton.compiler.compiler")
_stock_compile = _compiler.compile
_this_thread = threading.local()


@dataclass(frozen=True)
class Compilation:
    src: Any
    target: Any
    options: dict[str, Any] | None

    @cached_property
    def described(self) -> Described:
        """Raises Uncapturable."""
        return describe(self.src, self.target, self.options)

    @cached_property
    def request(self) -> CapturedRequest:
        described = self.described
        return CapturedRequest(active_device().profile, described.specialization, described.source)

    def front_end(self) -> str:
        return front_end_digest(self.src, self.target, self.options)

    def stock(self) -> Any:
        return _stock_compile(self.src, target=self.target, options=self.options)


class _Intercepted(BaseException):
    """Not an `Exception`, which the caller of the compiler may log as a failure."""


def intercept(action: Callable[[], object]) -> Compilation:
    """Run `action` as far as its call of the compiler, and give that call."""
    _this_thread.intercepting = True
    try:
        action()
    except _Intercepted as intercepted:
        compilation: Compilation = intercepted.args[0]
        return compilation
    finally:
        _this_thread.intercepting = False
    raise AssertionError("nothing was compiled")


def install(provider: Provider) -> None:
    def compile(src: Any, target: Any = None, options: Any = None, _env_vars: Any = None) -> Any:
        target = target or triton.runtime.driver.active.get_current_target()
        compilation = Compilation(src, target, options)
        if getattr(_this_thread, "intercepting", False):
            raise _Intercepted(compilation)
        if not is_active_target(target):
            return compilation.stock()
        if kernel := _provided(provider, compilation):
            return kernel
        compiled = compilation.stock()
        return Kernel.standing_for(compiled) if reachable(None) else compiled

    triton.compile = triton.compiler.compile = _compiler.compile = compile
    # A function that has run already keeps the compiler in an attribute, which this outranks.
    JITFunction.compile = property(lambda _: triton.compiler.compile, lambda _self, _value: None)


def _provided(provider: Provider, compilation: Compilation) -> Kernel | None:
    src = compilation.src
    name = kernel_name(src.fn) if isinstance(src, ASTSource) else str(src)
    if provider.skips(name):
        return None
    try:
        if not isinstance(src, ASTSource):
            cause = "it is compiled from a file of IR, not from a function."
            provider.cannot_capture(Obstacle(name, *calling_line(), cause))
            return None
        described = compilation.described
    except Uncapturable as error:
        provider.cannot_capture(Obstacle(name, error.file, error.line, str(error)))
        return None
    if (code := provider.code(compilation)) is None:
        return None
    # Triton fills this as it hashes a function, and raises at a launch if one has changed since.
    src.fn.used_global_vals = {**described.watched, **src.fn.used_global_vals}
    return Kernel(src, compilation.target, code, compilation)
