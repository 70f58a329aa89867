"""Lets kbundle narrow what `triton.autotune` benchmarks. The autotuner still does the rest."""

import sys
import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import triton
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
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
from kbundle.providers.captured.answers import Answers
from kbundle.runtime.devices.current import is_dry_run

_PASSED_OVER = (OutOfResources, CompileTimeAssertionFailure, PTXASError)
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
        except _PASSED_OVER:
            return False
        return True

    def first_that_runs(self) -> list[int]:
        """For a dry run of a skipped kernel, where nothing can be timed."""
        return [next(filter(self.runs, range(len(self.allowed))), 0)]

    @abstractmethod
    def _compilation(self, config: int) -> Compilation | None: ...

    @abstractmethod
    def _load(self, config: int) -> object: ...


class _Call(TritonCall):
    def __init__(self, autotuner: Any, kwargs: dict[str, Any], allowed: Sequence[Any]) -> None:
        super().__init__(autotuner, allowed)
        self.positional, self.keywords = dict(autotuner.nargs), kwargs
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
        return TuningKey(kernel_name(_function(self.autotuner)), dtypes, tune_by, bucket)

    @property
    def stream(self) -> int:
        driver = triton.runtime.driver.active
        return int(driver.get_current_stream(driver.get_current_device()))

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

    def finish(self, winner: int) -> None:
        """The program may count on what is zeroed between the benchmarks and its launch."""
        self.autotuner.pre_hook(self._named(winner), reset_only=True)

    def _named(self, config: int) -> dict[str, Any]:
        """The arguments as the autotuner's hooks get them."""
        return {**self.positional, **self.keywords, **self.allowed[config].all_kwargs()}

    def _call(self, config: int, *, warmup: bool) -> Callable[[], Any]:
        chosen = self.allowed[config]
        # Even for a warm-up, since it may set a descriptor's block, which is part of its type.
        if chosen.pre_hook:
            chosen.pre_hook(self._named(config))
        keywords = {**self.keywords, "warmup": warmup, **chosen.all_kwargs()}
        return partial(self.autotuner.fn.run, *self.positional.values(), **keywords)

    def _load(self, config: int) -> None:
        if kernel := self._call(config, warmup=True)():
            kernel._init_handles()

    def _compilation(self, config: int) -> Compilation | None:
        function = _function(self.autotuner)
        before, _this_thread.asking = getattr(_this_thread, "asking", None), id(function)
        try:
            return getattr(self._call(config, warmup=True)(), "compilation", None)
        except _Reached as reached:
            return reached.compilation
        finally:
            _this_thread.asking = before


def install(answers: Answers) -> None:
    stock_prune, stock_bench = Autotuner.prune_configs, Autotuner._bench
    stock_check_disk_cache, stock_do_compile = Autotuner.check_disk_cache, JITFunction._do_compile

    def captured(autotuner: Any) -> bool:
        function = _function(autotuner)
        return isinstance(function, JITFunction) and not answers.skips(kernel_name(function))

    def prune_configs(self: Any, kwargs: dict[str, Any]) -> list[Any]:
        allowed = list(stock_prune(self, kwargs))
        if len(allowed) > 1 and "grid" in kwargs:
            call = _Call(self, kwargs, allowed)
            if captured(self):
                allowed = [allowed[config] for config in answers.narrow(call)]
            elif is_dry_run():
                allowed = [allowed[config] for config in call.first_that_runs()]
            if len(allowed) == 1 and "warmup" in kwargs:
                call.finish(call.allowed.index(allowed[0]))
        self._kbundle_alone = len(allowed) == 1
        return allowed

    def bench(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Before 3.9, Triton benchmarks even a config that has no rival.
        alone = getattr(self, "_kbundle_alone", False)
        if alone and is_dry_run() and sys._getframe(1).f_globals is not stock_bench.__globals__:
            warnings.warn(
                f"kbundle: {type(self).__name__} asks a dry run for timings, and there are none. "
                "If it keeps its choices on disk, give the workload a cache of its own in `env`.",
                RuntimeWarning,
                stacklevel=2,
            )
        return [0.0, 0.0, 0.0] if alone else stock_bench(self, *args, **kwargs)

    def check_disk_cache(self: Any, key: Any, configs: Any, benchmark: Any) -> bool:
        # Its key takes a hash of Triton's whole library, and a run of the assembler.
        if not (captured(self) or is_dry_run()):
            return bool(stock_check_disk_cache(self, key, configs, benchmark))
        benchmark()
        return False

    def do_compile(
        self: Any, key: Any, signature: Any, device: int, *rest: Any, **named: Any
    ) -> Any:
        if getattr(_this_thread, "asking", None) == id(self):
            constants, options, attrs = rest[:3]
            src = self.ASTSource(self, signature, constants, attrs)
            raise _Reached(Compilation(src, self.device_caches[device][2], vars(options)))
        return stock_do_compile(self, key, signature, device, *rest, **named)

    patch(Autotuner, prune_configs=prune_configs, _bench=bench, check_disk_cache=check_disk_cache)
    patch(JITFunction, _do_compile=do_compile)


def _function(wrapper: Any) -> Any:
    while not isinstance(wrapper, JITFunction) and hasattr(wrapper, "fn"):
        wrapper = wrapper.fn
    return wrapper


def spelled(value: Any) -> Value:
    try:
        return as_param(Constant(encode(value)))
    except Uncapturable:
        return type(value).__name__
