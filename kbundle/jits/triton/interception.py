"""Replaces `triton.compile`, through which every kernel gets its code."""

import importlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import triton
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from kbundle.hooks.patching import patch
from kbundle.hooks.table import owner_of
from kbundle.jits.triton.describing import Described, describe
from kbundle.jits.triton.driver import (
    active_device,
    capture_disabled,
    has_started_cuda,
    is_active_target,
)
from kbundle.jits.triton.front_end import front_end_digest, source_of
from kbundle.jits.triton.kernels import Kernel
from kbundle.jits.triton.namespaces import back_end_digest, language_digest
from kbundle.jits.triton.naming import NAME, Uncapturable, kernel_name
from kbundle.model.captured import evidence_of
from kbundle.model.code import Variant
from kbundle.model.devices import Profile
from kbundle.model.specializations import Specialization
from kbundle.providers.captured.answers import Answers, CaptureProblem
from kbundle.runtime.devices.current import is_dry_run
from kbundle.system import tally
from kbundle.system.frames import calling_line

_compiler: Any = importlib.import_module("triton.compiler.compiler")
_stock_compile = _compiler.compile
_this_thread = threading.local()


@dataclass(frozen=True)
class Compilation:
    src: Any
    target: Any
    options: dict[str, Any] | None
    likely_device: Profile | None = None
    """The device to assume in a process that has not started CUDA."""

    @cached_property
    def described(self) -> Described:
        """The description of this call. Raises Uncapturable."""
        return describe(self.src, self.target, self.options)

    @property
    def wanted(self) -> Specialization:
        return self.described.specialization

    @cached_property
    def device(self) -> Profile:
        return self.likely_device or active_device().profile

    def front_end(self) -> str:
        return front_end_digest(self.src, self.target, self.options)

    def objection(self, found: Variant) -> str | None:
        """Return why shipped code cannot serve this call although its key matches, or None.

        Triton's front end is run only if the description may be incomplete, a module was renamed,
        or `triton.language` may have been patched.
        """
        made, evidence = found.specialization, evidence_of(found)
        if not (made and evidence):
            return "it was shipped without the digests that prove it right"
        if self.likely_device and made.asked:
            return None  # The kernel is looked up again for the real card.
        language, ir, back_end = evidence
        if back_end != back_end_digest():
            return "the program has patched Triton's NVIDIA back end"
        is_renamed = made.definitions.digest != self.wanted.definitions.digest
        is_patched = not language.startswith(language_digest(self.src.fn.is_gluon()))
        if not (self.described.is_incomplete or is_renamed or is_patched):
            return None
        src = source_of(self.src.fn, made, lambda path, _: self.src.constants.get(path))
        if front_end_digest(src, self.target, self.options).startswith(ir):
            return None
        if is_patched and language:
            return "the program has patched triton.language"
        return "Triton's front end makes other IR of the same source and globals"

    def stock(self) -> Any:
        return _stock_compile(self.src, target=self.target, options=self.options)


class _Intercepted(BaseException):
    """Ends `intercept`. It is no `Exception`, which the compiler's caller may log as a failure."""


def intercept(action: Callable[[], object]) -> Compilation:
    """Run `action` until it calls the compiler, and return that call."""
    _this_thread.intercepting = True
    try:
        action()
    except _Intercepted as intercepted:
        compilation: Compilation = intercepted.args[0]
        return compilation
    finally:
        _this_thread.intercepting = False
    raise AssertionError("nothing was compiled")


def install(answers: Answers) -> None:
    def compile(src: Any, target: Any = None, options: Any = None, _env_vars: Any = None) -> Any:
        target = target or triton.runtime.driver.active.get_current_target()
        compilation = Compilation(src, target, options)
        if getattr(_this_thread, "intercepting", False):
            raise _Intercepted(compilation)
        if capture_disabled.is_set():
            return compilation.stock()
        if not has_started_cuda():
            return _before_cuda(answers, compilation) or compilation.stock()
        if not is_active_target(target):
            return compilation.stock()
        if kernel := _answered(answers, compilation):
            return kernel
        with tally.Timed(owner_of(NAME, _name_of(compilation.src)), "compiling"):
            compiled = compilation.stock()
        return Kernel.from_compiled(compiled) if is_dry_run() else compiled

    for module in (triton, triton.compiler, _compiler):
        patch(module, compile=compile)
    # A function that has run already keeps the compiler in an attribute. A property overrides that.
    current = property(lambda _: triton.compiler.compile, lambda *_: None)
    patch(JITFunction, ["compile"], compile=current)


def _before_cuda(answers: Answers, compilation: Compilation) -> Any:
    """Serve a compile without starting CUDA, as Triton does when it is given a target."""
    target = compilation.target
    if not (likely := target.backend == "cuda" and answers.likely_device(int(target.arch))):
        return None
    kernel = _answered(answers, replace(compilation, likely_device=likely))
    if kernel and kernel.depends_on_the_card:
        # Triton's own compile would have asked the device as well.
        return _answered(answers, compilation) if is_active_target(target) else None
    return kernel


def _name_of(source: Any) -> str:
    return kernel_name(source.fn) if isinstance(source, ASTSource) else str(source)


def _answered(answers: Answers, compilation: Compilation) -> Kernel | None:
    src = compilation.src
    name = _name_of(src)
    if answers.skips(name) or hasattr(getattr(src, "fn", None), "_kbundle_only_timed"):
        return None
    try:
        if not isinstance(src, ASTSource):
            cause = "it is compiled from a file of IR, not from a function."
            answers.cannot_capture(NAME, CaptureProblem(name, *calling_line(), cause))
            return None
        described = compilation.described
    except Uncapturable as error:
        answers.cannot_capture(NAME, CaptureProblem(name, error.file, error.line, str(error)))
        return None
    if (code := answers.code(compilation)) is None:
        return None
    # Triton fills this as it hashes a function, and raises at a launch if one has changed since.
    src.fn.used_global_vals = {**described.watched, **src.fn.used_global_vals}
    return Kernel(src, compilation.target, code, compilation)
