"""Lets kbundle narrow what Inductor's autotuner compiles and benchmarks.

A kernel gets no code until its first launch, when there are arguments to try its configs on, and a
miss reaches the program as it is. Later launches run no code of this file.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import torch
import triton
from torch._inductor.runtime.hints import HeuristicType
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from kbundle.hooks.patching import patch
from kbundle.jits.inductor.configs import Search
from kbundle.jits.inductor.questions import is_timing
from kbundle.jits.triton.driver import active_device, capture_disabled
from kbundle.jits.triton.interception import Compilation, intercept
from kbundle.jits.triton.naming import NAME, Uncapturable, kernel_name
from kbundle.jits.triton.tuned_calls import TritonCall, cannot_benchmark
from kbundle.model.errors import Error
from kbundle.model.winners import TuningKey
from kbundle.providers.captured.answers import Answers
from kbundle.runtime.devices.current import is_dry_run


class _Call(TritonCall):
    def __init__(self, autotuner: Any, args: Any, kwargs: dict[str, Any], stream: int) -> None:
        super().__init__(autotuner, autotuner.configs or ())
        self.args, self.kwargs, self.stream = args, kwargs, stream
        self._launchers: dict[int, Any] = {}

    @cached_property
    def key(self) -> TuningKey:
        """The tuning key: Inductor's size hints, or for a user's kernel, its integer arguments."""
        function, signature = self.autotuner.fn, self.autotuner.triton_meta["signature"]
        dtypes = {name: kind[1:] for name, kind in signature.items() if kind.startswith("*")}
        passed = [name for name, kind in signature.items() if kind != "constexpr"]
        sizes = self.autotuner.size_hints or {
            name: value
            for name, value in (
                dict(zip(passed, self.args, strict=False)) | self.autotuner.triton_meta["constants"]
            ).items()
            if type(value) is int
        }
        return TuningKey(kernel_name(function), dtypes, tuple(sizes), tuple(sizes.values()))

    @contextmanager
    def trial(self, config: int) -> Iterator[Callable[[], object]]:
        """Give a launch to time, on copies of the arguments that it changes, as Inductor does."""
        triton.set_allocator(_allocate)
        args, kwargs = self.autotuner.clone_args(*self.args, **self.kwargs)
        self.autotuner.reset_to_zero_args(*args, **kwargs)
        yield partial(self._load(config), *args, **kwargs, stream=self.stream)

    def finish(self, winner: int) -> None:
        self.autotuner.reset_to_zero_args(*self.args, **self.kwargs)

    def _compilation(self, config: int) -> Compilation:
        return intercept(partial(self._compile, config))

    def _compile(self, config: int) -> Any:
        return self.autotuner._precompile_config(self.allowed[config])

    def _load(self, config: int) -> Any:
        if config not in self._launchers:
            self._launchers[config] = self._compile(config).make_launcher()
        return self._launchers[config]


def install(answers: Answers) -> None:
    stock_init, stock_precompile = CachingAutotuner.__init__, CachingAutotuner.precompile
    stock_precompile_config = CachingAutotuner._precompile_config
    stock_bench = CachingAutotuner.bench

    def skips(autotuner: Any) -> bool:
        return answers.skips(kernel_name(autotuner.fn))

    def is_left_to_triton(autotuner: Any) -> bool:
        name = kernel_name(autotuner.fn)
        return answers.skips(name) or answers.lacks(NAME, name, active_device().profile)

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(self, *args, **kwargs)
        if self.device_props.type != "cuda" or capture_disabled.is_set():
            return
        if is_dry_run() or not is_left_to_triton(self):
            self._kbundle_search = Search(self)
            # Inductor reads a template's registers before it launches it.
            if self.heuristic_type != HeuristicType.TEMPLATE:
                self.run = partial(first_run, self, threading.Lock())

    def precompile(self: Any, *args: Any, **kwargs: Any) -> None:
        if "run" not in vars(self) or is_timing():
            stock_precompile(self, *args, **kwargs)
        elif self.configs and not (skips(self) or self._kbundle_search.is_on):
            answers.expect(_Call(self, (), {}, 0))

    def precompile_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_timing() and not capture_disabled.is_set() and is_left_to_triton(self):
            self.fn._kbundle_only_timed = True
        return stock_precompile_config(self, *args, **kwargs)

    def bench(self: Any, *args: Any, **kwargs: Any) -> Any:
        """In a stream capture, give every config the same time, so Inductor takes the first."""
        is_the_programs = self.device_props.type == "cuda" and not is_timing()
        if is_the_programs and cannot_benchmark(self.fn.__name__):
            return 0.0
        return stock_bench(self, *args, **kwargs)

    def first_run(self: Any, lock: Any, *args: Any, stream: int, **kwargs: Any) -> Any:
        with lock:
            if "run" in vars(self):
                named = {name: value for name, value in kwargs.items() if name != "benchmark_run"}
                if is_timing():
                    self._kbundle_search.restore()
                else:
                    choose(_Call(self, args, named, stream))
                stock_precompile(self)
                del self.run
        return self.run(*args, stream=stream, **kwargs)

    def choose(call: _Call) -> None:
        autotuner, search = call.autotuner, call.autotuner._kbundle_search
        if search.is_on and not skips(autotuner):
            precompile = partial(stock_precompile, autotuner)
            if found := search.decide(answers, call.key, precompile, call.args, call.kwargs):
                autotuner.configs = [found]
                call.finish(0)
                return
        if len(call.allowed) > 1:
            # Later calls all take the code of the first call, so they need nothing more shipped.
            to_benchmark, _ = call.first_that_runs() if skips(autotuner) else answers.narrow(call)
            autotuner.configs = [call.allowed[config] for config in to_benchmark]
            if len(to_benchmark) == 1:
                # The program may count on what the benchmarking would have zeroed.
                call.finish(to_benchmark[0])

    patch(CachingAutotuner, __init__=__init__, precompile=precompile)
    patch(CachingAutotuner, _precompile_config=precompile_config, bench=bench)
    # Inductor would log a miss as a failed compile, with the kernel's whole text.
    log = logging.getLogger(CachingAutotuner.__module__)
    log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], Error)))


def is_narrowed(autotuner: Any) -> bool:
    """Whether kbundle chooses this autotuner's configs. If not, it is as Inductor made it."""
    return hasattr(autotuner, "_kbundle_search")


def report_miss(answers: Answers, autotuner: Any) -> None:
    """Report the miss of a kernel that a compile worker is about to compile."""
    configs, name = getattr(autotuner, "configs", None), kernel_name(autotuner.fn)
    if configs and not (
        is_timing() or answers.skips(name) or hasattr(autotuner, "_kbundle_missed")
    ):
        autotuner._kbundle_missed = True
        for config in configs:
            with suppress(Uncapturable):
                answers.code(intercept(partial(autotuner._precompile_config, config)))


def _allocate(size: int, alignment: int, stream: int | None) -> Any:
    """Allocate a kernel's scratch memory, as Inductor does at a real launch."""
    return torch.empty(size, dtype=torch.int8, device="cuda")
