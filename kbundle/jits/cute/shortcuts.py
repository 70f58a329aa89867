"""Skips tracing for a `cute.compile` whose key is known, by loading its host code as an object."""

import hashlib
import inspect
import pickle
import platform
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from cutlass._mlir import ir
from cutlass.base_dsl.compiler import CompileCallable
from cutlass.cutlass_dsl import CuTeDSL

from kbundle.hooks.patching import patch
from kbundle.jits.cute import NAME, keys, releases
from kbundle.jits.cute.compiling import Listener, compiling
from kbundle.jits.cute.launching import Launch, PendingFunction, in_objects
from kbundle.jits.cute.names import kernel_name
from kbundle.jits.reads import Reads
from kbundle.jits.spelling import Unspellable
from kbundle.jits.traced import finished, setting, shortcut
from kbundle.model.builds import Build
from kbundle.model.specializations import Specialization
from kbundle.providers.captured.answers import Answers, Code, Mode

_ENTRY = "kbundle"
_BASELINE_CPU = "x86-64" if platform.machine() == "x86_64" else "generic"


class _Shortcut(PendingFunction):
    """A compiled function that launches without tracing. Any other use of it traces after all."""

    def __init__(self, code: Code, function: Callable[..., Any], trace: Callable[[], Any]) -> None:
        assert code.variant.specialization is not None
        super().__init__(wanted := code.variant.specialization, lambda: finished(trace()))
        vars(self).update(_launch=Launch(wanted, code), _function=function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        should_launch = self._launch.should_launch(in_objects, (args, kwargs))
        return self._function(*args, **kwargs) if should_launch else None


def install(answers: Answers) -> None:
    stock = CompileCallable._compile

    def compile(self: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
        def trace(listener: Listener = lambda *_: None) -> Any:
            with releases.lock, setting(compiling, listener):
                return stock(self, func, *args, **kwargs)

        function, arguments = _unbound(func, args)
        if not (function and keys.libraries_of(function)) or answers.mode < Mode.LOAD:
            return trace()
        if answers.skips(kernel := kernel_name(function, arguments)):
            return trace()
        try:
            call = keys.Call(function, arguments, kwargs, self._compile_options.to_str())
        except Exception as error:  # Inspecting an arbitrary object can raise anything.
            other = f"looking at its arguments raises {type(error).__name__}"
            cause = str(error) if isinstance(error, Unspellable) else other
            return trace(partial(_offer, answers, Build(NAME, kernel).failing(cause), None))
        build = Build.of(NAME, kernel, call.inputs, "the processor", "Python")
        if answers.mode is Mode.RECORD:
            return _recorded(answers, build, call, trace)
        if shipped := shortcut(answers, build):
            found, code = shipped
            if change := call.watcher.change(Reads(*pickle.loads(found.read("reads")))):
                answers.put(build.failing(change))
                return trace()
            if loaded := _load(found, code):
                return _Shortcut(code, loaded, trace)
        return trace(partial(_offer, answers, build, None))

    patch(CompileCallable, _compile=compile)


def _recorded(answers: Answers, build: Build, call: keys.Call, trace: Callable[..., Any]) -> Any:
    """Trace and record what is read. The shortcut is made once the function has its code."""

    def offer(*made: Any) -> None:
        offers.append(made) if is_tracing else _offer(answers, build, reads, *made)

    offers: list[Any] = []
    is_tracing, reads = True, None
    with call.watcher.watching():
        compiled = trace(offer)
    try:
        reads = call.watcher.record(call.classes)
    except Unspellable as error:
        build = build.failing(str(error))
    is_tracing = False
    for made in offers:
        offer(*made)
    return compiled


def _offer(
    answers: Answers,
    build: Build,
    reads: Reads | None,
    wanted: Specialization,
    code: Code | None,
    compiled: Any,
) -> None:
    """Report a traced function to `answers`. If there are `reads`, this ships its shortcut."""
    if not code:
        # This is a miss, but `check` must still learn that a shipped shortcut gives other code.
        if reads:
            answers.put(build.giving(wanted.definitions.digest))
        return
    if not (build.cause or _is_plain(compiled)):
        build = build.failing("it is not a plain call through TVM FFI")
    elif reads and (made := _export(compiled, code)):
        build = build.giving(wanted.definitions.digest, object=made, reads=pickle.dumps((*reads,)))
    answers.put(build)


def install_ffi() -> None:
    from cutlass.cutlass_dsl.tvm_ffi_provider import TVMFFIJitCompiledFunctionWithKwargs as Kind

    stock = Kind.__init__

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        flattened = {"map_dataclass_to_tuple": kwargs.get("map_dataclass_to_tuple", [])}
        self.kbundle_keywords = kwargs["kwargs_wrapper_spec"]._asdict() | flattened
        stock(self, *args, **kwargs)

    patch(Kind, __init__=__init__)


def _unbound(func: Any, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """Return the plain function that is traced, or None, and its arguments including `self`."""
    bound: Any = func if inspect.isroutine(func) else getattr(func, "__call__", None)  # noqa: B004
    if inspect.ismethod(bound):
        bound, args = bound.__func__, (bound.__self__, *args)
    return inspect.unwrap(bound) if inspect.isfunction(bound) else None, args


def _is_plain(compiled: Any) -> bool:
    """Whether calling a compiled function does nothing but call its host code."""
    return (
        hasattr(compiled, "kbundle_keywords")
        and not releases.converts_arguments(compiled)
        and not compiled.total_added_arguments
    )


def _export(compiled: Any, code: Code) -> bytes | None:
    _aim_at_baseline_cpu(compiled.ir_module)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "host.o")
        compiled.export_to_c(str(path), _ENTRY, export_only_tvm_ffi_symbols=True)
        made = path.read_bytes()
    before, cubin, after = made.partition(bytes(code.module.image))
    parts = before, hashlib.sha256(cubin).digest(), after, compiled.kbundle_keywords
    return pickle.dumps(parts) if cubin else None


def _aim_at_baseline_cpu(module: Any) -> None:
    """Make the host code portable. LLVM would otherwise use every feature of this CPU."""
    cpu = ir.StringAttr.get(_BASELINE_CPU, module.context)
    none = ir.Attribute.parse("#llvm.target_features<[]>", module.context)
    for function in (each for each in module.body if each.operation.name == "llvm.func"):
        function.attributes["target_cpu"], function.attributes["target_features"] = cpu, none


def _load(build: Build, code: Code) -> Callable[..., Any] | None:
    """Load a shortcut's host code. Returns None if it was built around a different cubin."""
    import tvm_ffi
    from cutlass._mlir._mlir_libs._cutlass_ir._execution_engine import BinaryExecutionEngine
    from tvm_ffi.utils.kwargs_wrapper import make_kwargs_wrapper

    before, digest, after, keywords = pickle.loads(build.read("object"))
    if hashlib.sha256(cubin := bytes(code.module.image)).digest() != digest:
        return None
    engine = BinaryExecutionEngine(
        before + cubin + after, CuTeDSL._get_dsl().get_shared_libs(), True
    )
    entry = engine.lookup(f"__tvm_ffi_{_ENTRY}")
    function = tvm_ffi.Function.__from_extern_c__(entry, keep_alive_object=engine)
    wrapper: Callable[..., Any] = make_kwargs_wrapper(function, **keywords)
    return wrapper
