"""Lets a provider narrow what `triton.autotune` benchmarks. The autotuner still does the rest."""

import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import triton
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.jit import JITFunction, MockTensor

from kbundle.capture.provider import Provider
from kbundle.capture.triton.compiling import Compilation
from kbundle.capture.triton.describing import Uncapturable, encode, kernel_name
from kbundle.capture.triton.driver import active_device
from kbundle.model.candidates import Value
from kbundle.model.captured import Config, TuningKey
from kbundle.model.requests import CapturedRequest
from kbundle.model.specializations import Constant, as_param
from kbundle.runtime.devices.current import reachable

PASSED_OVER = (OutOfResources, CompileTimeAssertionFailure, PTXASError)
"""The errors for which Triton drops a config."""
_this_thread = threading.local()


class _Reached(Exception):
    """Ends a call that was made only to learn what it would compile."""

    def __init__(self, compilation: Compilation) -> None:
        self.compilation = compilation


class Race:
    def __init__(self, autotuner: Any, kwargs: dict[str, Any], allowed: Sequence[Any]) -> None:
        self.autotuner, self.allowed = autotuner, allowed
        self.positional = dict(autotuner.nargs)
        if "warmup" not in kwargs:
            self.positional = {n: MockTensor.wrap_dtype(v) for n, v in self.positional.items()}
        self.keywords = kwargs
        self.device = active_device().profile
        self._requests: dict[int, CapturedRequest | None] = {}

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

    @cached_property
    def configs(self) -> list[Config]:
        return [{n: spelled(v) for n, v in item.all_kwargs().items()} for item in self.allowed]

    def request(self, config: int) -> CapturedRequest | None:
        if config not in self._requests:
            self._requests[config] = self._ask(config)
        return self._requests[config]

    def runs(self, config: int) -> bool:
        try:
            if kernel := self._warm_up(config):
                kernel._init_handles()
        except PASSED_OVER:
            return False
        return True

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

    def _warm_up(self, config: int) -> Any:
        return self._call(config, warmup=True)()

    def _ask(self, config: int) -> CapturedRequest | None:
        function = _function(self.autotuner)
        before, _this_thread.asking = getattr(_this_thread, "asking", None), id(function)
        try:
            kernel = self._warm_up(config)
            compilation = getattr(kernel, "compilation", None)
        except _Reached as reached:
            compilation = reached.compilation
        finally:
            _this_thread.asking = before
        try:
            return compilation.request if compilation else None
        except Uncapturable:
            return None


def install(provider: Provider) -> None:
    stock_prune, stock_bench = Autotuner.prune_configs, Autotuner._bench
    stock_check_disk_cache, stock_do_compile = Autotuner.check_disk_cache, JITFunction._do_compile

    def captured(autotuner: Any) -> bool:
        function = _function(autotuner)
        return isinstance(function, JITFunction) and not provider.skips(kernel_name(function))

    def prune_configs(self: Any, kwargs: dict[str, Any]) -> list[Any]:
        allowed = list(stock_prune(self, kwargs))
        if len(allowed) > 1 and "grid" in kwargs:
            race = Race(self, kwargs, allowed)
            if captured(self):
                allowed = [allowed[config] for config in provider.narrow(race)]
            elif reachable(None):
                allowed = [allowed[next(filter(race.runs, range(len(allowed))), 0)]]
            if len(allowed) == 1 and "warmup" in kwargs:
                race.finish(race.allowed.index(allowed[0]))
        self._kbundle_alone = len(allowed) == 1
        return allowed

    def bench(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Before 3.9, Triton benchmarks even a config that has no rival.
        alone = getattr(self, "_kbundle_alone", False)
        if alone and reachable(None) and sys._getframe(1).f_globals is not stock_bench.__globals__:
            warnings.warn(
                f"kbundle: {type(self).__name__} asks a dry run for timings, and there are none. "
                "If it keeps its choices on disk, give the workload a cache of its own in `env`.",
                RuntimeWarning,
                stacklevel=2,
            )
        return [0.0, 0.0, 0.0] if alone else stock_bench(self, *args, **kwargs)

    def check_disk_cache(self: Any, key: Any, configs: Any, benchmark: Any) -> bool:
        # Its key takes a hash of Triton's whole library, and a run of the assembler.
        if not (captured(self) or reachable(None)):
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

    Autotuner.prune_configs, Autotuner._bench = prune_configs, bench
    Autotuner.check_disk_cache, JITFunction._do_compile = check_disk_cache, do_compile


def _function(wrapper: Any) -> Any:
    while not isinstance(wrapper, JITFunction) and hasattr(wrapper, "fn"):
        wrapper = wrapper.fn
    return wrapper


def spelled(value: Any) -> Value:
    try:
        return as_param(Constant(encode(value)))
    except Uncapturable:
        return type(value).__name__
