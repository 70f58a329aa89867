"""Replaces TileLang's kernel cache, through which every kernel is compiled."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import tilelang
from tilelang.cache.kernel_cache import KernelCache
from tilelang.jit import JITImpl

from kbundle.hooks.patching import patch
from kbundle.jits.spelling import Unspellable
from kbundle.jits.tilelang import NAME, describing, lowering
from kbundle.jits.tilelang.describing import Origin
from kbundle.jits.tilelang.headers import Unfollowable
from kbundle.jits.tilelang.releases import Route
from kbundle.jits.tilelang.shortcuts import Call, watcher
from kbundle.jits.traced import Pending, Traced, finished, leave_to_jit, probing, shortcut
from kbundle.model.specializations import Specialization
from kbundle.providers.captured.answers import Answers, Code, Mode
from kbundle.runtime.launch.uses import note_use
from kbundle.system import tally

_OPTIONS = "out_idx", "pass_configs", "compile_flags"
_NEED_HOST_SOURCE = "export_library", "get_host_source"
"""The methods that need the host's source, so that calling one lowers the kernel after all."""
_OTHER_ROUTE = "only TileLang's default route is captured, by TVM FFI and nvcc to one cubin."


class _Compile:
    def __init__(self, answers: Answers, call: Call, stock: Any) -> None:
        self._answers, self._call, self._stock = answers, call, cache(stock)
        self._build = call.build

    def kernel(self) -> Any:
        """Return a `JITKernel`, or a proxy that makes one when it is first used."""
        try:
            may_load = self._answers.mode is Mode.LOAD and self._build.key
            return (may_load and self._by_shortcut()) or self._by_lowering()
        except Unfollowable as cause:
            leave_to_jit(self._answers, NAME, self._build.name, str(cause))
            return self._stock()

    def _by_shortcut(self) -> Any:
        answers, call = self._answers, self._call
        shipped = shortcut(answers, call.build) or shortcut(answers, call.as_of_version_3())
        if not shipped:
            return None
        found, code = shipped
        if change := call.change(found):
            answers.put(call.build.failing(change))
            return self._by_lowering(report=False)
        made, kernel = code.variant.specialization, call.load(found, bytes(code.module.image))
        assert made is not None
        whole = Pending(made, lambda: finished(self._by_lowering(report=False)))
        for name in _NEED_HOST_SOURCE:
            setattr(kernel, name, partial(_call_method, whole, name))
        return _watched(kernel, made, code)

    def _by_lowering(self, *, report: bool = True) -> Any:
        """Lower the kernel. With `report`, tell `Answers` that host code has been made."""
        answers, call, build, reads = self._answers, self._call, self._build, None
        is_shipping = answers.mode is Mode.RECORD and build.key
        with watcher.watching() if is_shipping else nullcontext():
            options = call.options | call.route.keywords
            found = lowering.lower(partial(tilelang.JITKernel, call.func, **options))
        if not found:
            leave_to_jit(answers, NAME, build.name, _OTHER_ROUTE)
            return self._stock()
        try:
            reads = watcher.record() if is_shipping else None
        except Unspellable as error:
            build = build.failing(str(error))
        kernel, lowered = found
        traced = Traced(describing.specialization(call.func, lowered, call.origin), self._stock)

        def finish() -> Any:
            code = answers.code(traced)
            # After a miss, `check` must still learn that a shipped shortcut gives other code.
            if report and (code or reads):
                artifacts = call.export(kernel, lowered, reads) if code and reads else {}
                answers.put(build.giving(traced.wanted.definitions.digest, **artifacts))
            if not code:
                with tally.Timed(NAME, "compiling"):
                    return _watched(self._stock(), traced.wanted, None)
            lowered.attach(kernel.artifact.rt_mod, bytes(code.module.image))
            return _watched(kernel, traced.wanted, code)

        waits = probing.get() or answers.can_wait(traced)
        return Pending(traced.wanted, finish) if waits else finish()


def install(answers: Answers) -> None:
    stock_cached, stock_get_tir = KernelCache.cached, JITImpl.get_tir
    signature = inspect.signature(stock_cached)
    origins: dict[Any, Origin] = {}
    kernels: dict[str, Any] = {}

    def get_tir(self: Any, *args: Any, **kwargs: Any) -> Any:
        func = stock_get_tir(self, *args, **kwargs)
        if inspect.isfunction(function := getattr(self.func, "orig_func", self.func)):
            named = dict(zip(self.signature.parameters, args, strict=False)) | kwargs
            shown = {name: value for name, value in named.items() if not hasattr(value, "shape")}
            origins[func] = Origin.of_call(function, shown)
        return func

    def cached(*args: Any, **kwargs: Any) -> Any:
        (call := signature.bind(*args, **kwargs)).apply_defaults()
        func, route = call.arguments["func"], Route.of(call.arguments)
        stock: Callable[[], Any] = partial(stock_cached, *args, **kwargs)
        if not route.is_cuda:
            return stock()
        origin = origins.pop(func, None) or Origin.of_function(func)
        if answers.skips(origin.kernel):
            return stock()
        if route.execution_backend != "tvm_ffi":
            leave_to_jit(answers, NAME, origin.kernel, _OTHER_ROUTE)
            return stock()
        options = {name: call.arguments[name] for name in _OPTIONS}
        job = _Compile(answers, asked := Call(func, options, route, origin), stock)
        if not asked.build.key:
            return job.kernel()
        # The key does not say which folders the flags name.
        if (name := f"{origin.kernel} {asked.build.key} {asked.flags}") not in kernels:
            kernels[name] = job.kernel()
        return kernels[name]

    patch(KernelCache, cached=cached)
    patch(JITImpl, get_tir=get_tir)


def _call_method(owner: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def _watched(kernel: Any, wanted: Specialization, code: Code | None) -> Any:
    kernel.kbundle_wanted, launch = wanted, kernel.torch_function
    if code and (choice := code.choice):

        def counted(*args: Any, **kwargs: Any) -> Any:
            note_use(choice, 1)
            return launch(*args, **kwargs)

        kernel.torch_function = kernel.adapter.func = counted
    return kernel
