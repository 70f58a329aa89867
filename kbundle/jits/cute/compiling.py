"""Replaces CuTe's compiler, the step between tracing and the JIT compile of the host code."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import Any

from cutlass._mlir import ir
from cutlass.base_dsl import common, compiler
from cutlass.cutlass_dsl.cutlass import CutlassBaseDSL

from kbundle.hooks.patching import patch, require
from kbundle.hooks.table import owner_of
from kbundle.jits.cute import NAME, describing, launching, lowered, releases
from kbundle.jits.cute.names import kernel_name
from kbundle.jits.traced import Traced, leave_to_jit, probing, setting
from kbundle.model.specializations import Specialization
from kbundle.model.targets import Target
from kbundle.providers.captured.answers import Answers, Code, Mode
from kbundle.runtime.devices.current import current_device
from kbundle.system import tally

_PER_COMPILE_STATE = ("compile_options", "kernel_info", "num_kernels")
"""The attributes that the DSL resets as soon as it has compiled."""
_NO_HOST_CODE = "CuTe DSL needs its host code. Set `host_code = true` in [capture]."
_is_served = ContextVar("is_served", default=False)
"""Whether the module being compiled comes from the bundle, and so is compiled already."""

Listener = Callable[[Specialization, Code | None, Any], None]
compiling: ContextVar[Listener | None] = ContextVar("compiling", default=None)
"""The listener of the current `cute.compile`. It is called once the function has its code."""


class _PendingFunction(launching.PendingFunction):
    def seal_specialization(self, spec: object) -> None:
        """Finish the compile only for a real `spec`, since CuTe calls this on every function."""
        if spec is not None:
            self._finish().seal_specialization(spec)


class _Compile:
    """One call of `compile_and_cache`, which can be carried out after the DSL has moved on."""

    def __init__(
        self, stock: Callable[..., Any], call: inspect.BoundArguments, may_cache: bool
    ) -> None:
        """`may_cache` says whether CuTe may cache on disk what it compiles itself."""
        self._stock, self._given, self._may_cache = stock, call.arguments, may_cache
        self._dsl, self._module = self._given["self"], self._given["module"]
        self._state = {name: getattr(self._dsl, name) for name in _PER_COMPILE_STATE}
        self._options, self._entry = self._dsl.compile_options, self._given["function_name"]
        self._arch = self._options.gpu_arch or self._dsl.envar.arch

    def why_uncapturable(self) -> str | None:
        if self._options.dump_ptx_path or self._options.dump_sass_path:
            return "it is asked to keep its PTX or SASS, which a bundle does not have."
        if self._options.options[compiler.LinkLibraries].value:
            return "it links a library of its own."
        if current_device().profile.sm not in Target.parse(self._arch).capabilities:
            return f"it is compiled for {self._arch}, which is not this GPU."
        return None

    def describe(self) -> Specialization:
        dsl, given = self._dsl, self._given
        text = self._module.operation.get_asm(
            print_generic_op_form=True, enable_debug_info=self._options.generate_line_info
        )
        mangled, function = given["function_name"], given["funcBody"]
        self._entry = describing.entry_name(text, mangled, function)
        return describing.specialization(
            text.replace(f'sym_name = "{mangled}"', f'sym_name = "{self._entry}"'),
            dsl.preprocess_pipeline(dsl._get_pipeline(given["pipeline"]), self._arch),
            Target.parse(self._arch),
            function,
            given["signature"],
            given["full_args"],
        )

    def stock(self) -> Any:
        with self._resumed(may_cache=self._may_cache):
            return self._stock(**self._given)

    def served(self, host: bytes, cubin: bytes) -> Any:
        if path := self._options.full_cubin_path:
            Path(path).write_bytes(cubin)
        with self._resumed(may_cache=False), setting(_is_served, True):
            module = ir.Module.parse(lowered.join(host.decode(), cubin))
            return self._stock(**self._given | {"module": module, "function_name": self._entry})

    @contextmanager
    def _resumed(self, *, may_cache: bool) -> Iterator[None]:
        dsl, settings = self._dsl, self._dsl.envar
        with (
            releases.lock,
            self._module.context,
            ir.Location.unknown(),
            common.active_env_manager(settings),
            releases.using_options(self._options),
        ):
            before = {name: getattr(dsl, name) for name in self._state}
            was_off = settings.disable_file_caching
            vars(dsl).update(self._state)
            settings.disable_file_caching = was_off or not may_cache
            try:
                yield
            finally:
                vars(dsl).update(before)
                settings.disable_file_caching = was_off


def install(answers: Answers, *, is_replay: bool) -> None:
    require("cutlass.base_dsl.common:active_env_manager")
    stock, stock_compile = CutlassBaseDSL.compile_and_cache, compiler.Compiler.compile
    signature = inspect.signature(stock)

    def compile_and_cache(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.num_kernels:
            return stock(self, *args, **kwargs)
        call = signature.bind(self, *args, **kwargs)
        kernel = kernel_name(call.arguments["funcBody"], call.arguments["full_args"])
        try:
            job = _Compile(stock, call, not is_replay)
            cause = _NO_HOST_CODE if answers.mode is Mode.OFF else job.why_uncapturable()
            compile_afresh: Callable[[], Any] = job.stock
            wanted = None if answers.skips(kernel) or cause else job.describe()
        except AttributeError as error:  # Only a compile shows what a later release's objects lack.
            cause = f"kbundle needs a name that this release of CuTe DSL lacks ({error})."
            wanted, compile_afresh = None, partial(stock, self, *args, **kwargs)
        if not wanted:
            if cause and not answers.skips(kernel):
                leave_to_jit(answers, NAME, kernel, cause)
            return launching.watched(compile_afresh(), None, None)
        traced, listener = Traced(wanted, cache(job.stock)), compiling.get()

        def finish() -> Any:
            code = answers.code(traced)
            if code and code.launcher:
                function = job.served(code.launcher, bytes(code.module.image))
            else:
                with tally.Timed(owner_of(NAME, traced.wanted.kernel), "compiling"):
                    function = traced.stock()
            if listener:
                listener(traced.wanted, code, function)
            return launching.watched(function, traced.wanted, code)

        if listener and (probing.get() or answers.can_wait(traced)):
            return _PendingFunction(traced.wanted, finish)
        return finish()

    def compile(self: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_served.get():
            return stock_compile(self, module, *args, **kwargs)
        if self._post_compile_hook:
            self._post_compile_hook(module)
        return module

    patch(CutlassBaseDSL, compile_and_cache=compile_and_cache)
    patch(compiler.Compiler, compile=compile)
