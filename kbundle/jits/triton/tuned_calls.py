"""Represents a call of an autotuner, and finds what it would compile with each config."""

import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any

import triton
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.jit import JITFunction, MockTensor

from kbundle.hooks.patching import patch
from kbundle.jits.triton.describing import encode
from kbundle.jits.triton.driver import active_device
from kbundle.jits.triton.interception import Compilation
from kbundle.jits.triton.naming import NAME, Uncapturable, kernel_name, target_of
from kbundle.model.candidates import Value
from kbundle.model.specializations import Constant, Specialization, as_param
from kbundle.model.winners import Config, TuningKey
from kbundle.providers.captured.answers import Narrowed
from kbundle.system.frames import calling_line, warn

_CONFIG_ERRORS = (OutOfResources, CompileTimeAssertionFailure, PTXASError)
"""The errors for which Triton drops a config."""
_this_thread = threading.local()


class _Reached(Exception):
    """Ends a call that was made only to learn what it would compile."""

    def __init__(self, compilation: Compilation) -> None:
        self.compilation = compilation


class TritonCall(ABC):
    """A `TunedCall` of any autotuner whose configs are Triton's."""

    jit = NAME

    def __init__(self, autotuner: Any, allowed: Sequence[Any]) -> None:
        self.autotuner, self.allowed, self.device = autotuner, allowed, active_device().profile
        self.target = target_of(self.device.sm)
        self._wanted: dict[int, Specialization | None] = {}

    @cached_property
    def configs(self) -> list[Config]:
        return [{n: spelled(v) for n, v in item.all_kwargs().items()} for item in self.allowed]

    def wanted(self, config: int) -> Specialization | None:
        if config not in self._wanted:
            try:
                found = self._compilation(config)
                self._wanted[config] = found.wanted if found else None
            except Uncapturable:
                self._wanted[config] = None
        return self._wanted[config]

    def runs(self, config: int) -> bool:
        try:
            self._load(config)
        except _CONFIG_ERRORS:
            return False
        return True

    def first_that_runs(self) -> Narrowed:
        """Choose the first config that runs. A dry run cannot time a skipped kernel's configs."""
        return Narrowed([next(filter(self.runs, range(len(self.allowed))), 0)])

    @abstractmethod
    def _compilation(self, config: int) -> Compilation | None: ...

    @abstractmethod
    def _load(self, config: int) -> object: ...


class AutotunerCall(TritonCall):
    def __init__(
        self,
        autotuner: Any,
        positional: dict[str, Any],
        kwargs: dict[str, Any],
        allowed: Sequence[Any],
    ) -> None:
        super().__init__(autotuner, allowed)
        self.positional, self.keywords = dict(positional), kwargs
        if "warmup" not in kwargs:
            self.positional = {n: MockTensor.wrap_dtype(v) for n, v in self.positional.items()}

    @cached_property
    def key(self) -> TuningKey:
        names = self.autotuner.arg_names
        given = {n: v for n, v in (self.positional | self.keywords).items() if n in names}
        tune_by = tuple(name for name in self.autotuner.keys if name in given)
        dtypes = {
            name: str(v.dtype).removeprefix("torch.")
            for name, v in given.items()
            if hasattr(v, "dtype")
        }
        bucket = tuple(spelled(given[name]) for name in tune_by)
        return TuningKey(kernel_name(function_of(self.autotuner)), dtypes, tune_by, bucket)

    @property
    def stream(self) -> int:
        return _current_stream()

    @contextmanager
    def trial(self, config: int) -> Iterator[Callable[[], object]]:
        launch, named = self._call(config, warmup=False), self._named(config)
        self.autotuner.pre_hook(named)
        try:
            yield launch
        except Exception as error:
            self.autotuner.post_hook(named, exception=error)
            raise
        self.autotuner.post_hook(named, exception=None)

    def run_hooks(self, possible_winners: Sequence[int]) -> None:
        """Run the hooks as a race would, since they may launch kernels of their own."""
        for config in possible_winners:
            with self.trial(config):
                pass
            self.finish(config)

    def finish(self, winner: int) -> None:
        """Run the hook that resets tensors after the benchmarks, which the program may rely on."""
        self.autotuner.pre_hook(self._named(winner), reset_only=True)

    def _named(self, config: int) -> dict[str, Any]:
        """Return the arguments as the autotuner's hooks get them."""
        return {**self.positional, **self.keywords, **self.allowed[config].all_kwargs()}

    def _call(self, config: int, *, warmup: bool) -> Callable[[], Any]:
        chosen = self.allowed[config]
        # Run the hook even for a warm-up: it may set a descriptor's block, which is part of its
        # type.
        if chosen.pre_hook:
            chosen.pre_hook(self._named(config))
        keywords = {**self.keywords, "warmup": warmup, **chosen.all_kwargs()}
        return partial(self.autotuner.fn.run, *self.positional.values(), **keywords)

    def _load(self, config: int) -> None:
        if kernel := self._call(config, warmup=True)():
            kernel._init_handles()

    def _compilation(self, config: int) -> Compilation | None:
        function = function_of(self.autotuner)
        before, _this_thread.asking = getattr(_this_thread, "asking", None), id(function)
        try:
            return getattr(self._call(config, warmup=True)(), "compilation", None)
        except _Reached as reached:
            return reached.compilation
        finally:
            _this_thread.asking = before


def install() -> None:
    stock_do_compile = JITFunction._do_compile

    def do_compile(
        self: Any, key: Any, signature: Any, device: int, *rest: Any, **named: Any
    ) -> Any:
        if getattr(_this_thread, "asking", None) != id(self):
            _this_thread.compiling = id(self), device, key
            return stock_do_compile(self, key, signature, device, *rest, **named)
        # Store this among Triton's own keys, so that it is cleared with them.
        _, keys, target, *_ = self.device_caches[device]
        if (__name__, key) not in keys:
            constants, options, attrs = rest[:3]
            src = self.ASTSource(self, signature, constants, attrs)
            keys[__name__, key] = Compilation(src, target, vars(options))
        raise _Reached(keys[__name__, key])

    patch(JITFunction, _do_compile=do_compile)
    # This key only tells background compiles apart, and Triton's version runs the assembler.
    patch(sys.modules["triton.runtime.jit"], get_cache_key=lambda *_: _this_thread.compiling)


def cannot_benchmark(kernel: str) -> bool:
    """Whether the current stream is being captured, which a benchmark would spoil. Warns if so.

    Without kbundle, a program can rely there on tuning results cached on disk. kbundle does not use
    those.
    """
    if is_captured := active_device().in_stream_capture(_current_stream()):
        _warn_of_first_config(kernel, calling_line())
    return is_captured


@cache
def _warn_of_first_config(kernel: str, line: tuple[str, int]) -> None:
    """Warn once for each kernel and `line`, although Inductor asks again for every config."""
    warn(
        "untuned-in-capture",
        f"{kernel} takes its first config, since it is first launched in a stream capture, where "
        "none can be timed. Launch it once before, or run `kbundle tune`.",
    )


def _current_stream() -> int:
    driver = triton.runtime.driver.active
    return int(driver.get_current_stream(driver.get_current_device()))


def function_of(wrapper: Any) -> Any:
    while not isinstance(wrapper, JITFunction) and hasattr(wrapper, "fn"):
        wrapper = wrapper.fn
    return wrapper


def spelled(value: Any) -> Value:
    try:
        return as_param(Constant(encode(value)))
    except Uncapturable:
        return type(value).__name__
