"""Takes the place of TileLang's cache, through which every kernel is compiled."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import tilelang
from tilelang.cache.kernel_cache import KernelCache
from tilelang.jit import JITImpl

from kbundle.hooks.patching import patch
from kbundle.jits.tilelang import NAME, describing, lowering, shortcuts
from kbundle.jits.tilelang.describing import Origin
from kbundle.jits.tilelang.headers import Unfollowable
from kbundle.jits.traced import Pending, Traced, finished, leave, probing, shortcut
from kbundle.model.builds import Build
from kbundle.model.specializations import Specialization
from kbundle.providers.captured.answers import Answers, Code, Mode
from kbundle.runtime.launch.uses import note_use

_OPTIONS = "out_idx", "pass_configs", "compile_flags", "backend_context"
_OF_THE_HOSTS_SOURCE = "export_library", "get_host_source"
"""The methods for which a shortcut is lowered after all."""
_OTHER_ROUTE = "only TileLang's default route is captured, by TVM FFI and nvcc to one cubin."


class _Compile:
    def __init__(
        self, answers: Answers, func: Any, options: dict[str, Any], origin: Origin, stock: Any
    ) -> None:
        self._answers, self._func, self._options = answers, func, options
        self._origin, self._stock = origin, cache(stock)

    def kernel(self, key: str | None) -> Any:
        """A `JITKernel`, or what stands for one."""
        try:
            return (key and self._by_shortcut(key)) or self._by_lowering(key)
        except Unfollowable as cause:
            leave(self._answers, NAME, self._origin.kernel, str(cause))
            return self._stock()

    def _by_shortcut(self, key: str) -> Any:
        if not (found := shortcut(self._answers, Build(NAME, self._origin.kernel, key))):
            return None
        build, code = found
        made = code.variant.specialization
        assert made is not None
        lowered, library = shortcuts.unpack(bytes(build.artifacts[0].data))
        # Which headers there are is known only from the source.
        if describing.definitions_of(lowered, self._origin)[0].digest != made.definitions.digest:
            return None
        cubin = bytes(code.module.image)
        kernel = shortcuts.load(self._func, self._options, lowered, library, cubin)
        whole = Pending(made, lambda: finished(self._by_lowering(None)))
        for name in _OF_THE_HOSTS_SOURCE:
            setattr(kernel, name, partial(_call_method, whole, name))
        return _watched(kernel, made, code)

    def _by_lowering(self, key: str | None) -> Any:
        answers = self._answers
        if not (found := lowering.lower(partial(tilelang.JITKernel, self._func, **self._options))):
            leave(answers, NAME, self._origin.kernel, _OTHER_ROUTE)
            return self._stock()
        kernel, lowered = found
        traced = Traced(describing.specialization(self._func, lowered, self._origin), self._stock)

        def finish() -> Any:
            if not (code := answers.code(traced)):
                return _watched(self._stock(), traced.wanted, None)
            if key:
                build = Build(NAME, self._origin.kernel, key, {"the call": key})
                if answers.mode is Mode.RECORD:
                    library = shortcuts.export(kernel, lowered)
                    build = build.giving(traced.wanted.definitions.digest, library=library)
                answers.put(build)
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
        func, context = call.arguments["func"], call.arguments["backend_context"]
        stock: Callable[[], Any] = partial(stock_cached, *args, **kwargs)
        if not (context and context.target.kind.name == "cuda"):
            return stock()
        origin = origins.pop(func, None) or Origin.of_function(func)
        if answers.skips(origin.kernel):
            return stock()
        if context.execution_backend.name != "tvm_ffi":
            leave(answers, NAME, origin.kernel, _OTHER_ROUTE)
            return stock()
        options = {name: call.arguments[name] for name in _OPTIONS}
        job, key = _Compile(answers, func, options, origin, stock), shortcuts.key_of(func, options)
        if key is None:
            return job.kernel(None)
        if (name := f"{origin.kernel} {key}") not in kernels:
            kernels[name] = job.kernel(key)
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
