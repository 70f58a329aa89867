"""Lets a provider narrow what Inductor's autotuner compiles and benchmarks.

A kernel gets no code until its first launch, when there are arguments to try its configs on, and a
miss reaches the program as it is. Later launches run no code of this file.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
import triton
from torch._inductor.runtime.hints import HeuristicType
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from kbundle.capture.inductor.configs import configs_of, stop_adding_configs
from kbundle.capture.provider import Provider
from kbundle.capture.triton.autotuning import PASSED_OVER, spelled
from kbundle.capture.triton.compiling import intercept
from kbundle.capture.triton.driver import active_device
from kbundle.capture.triton.naming import Uncapturable, kernel_name
from kbundle.model.captured import Config, TuningKey
from kbundle.model.requests import CapturedRequest
from kbundle.runtime.devices.current import reachable


class Race:
    def __init__(self, autotuner: Any, args: Any, kwargs: dict[str, Any], stream: int) -> None:
        self.autotuner, self.args, self.kwargs, self.stream = autotuner, args, kwargs, stream
        self.allowed = autotuner.configs
        self.device = active_device().profile
        self._requests: dict[int, CapturedRequest | None] = {}
        self._launchers: dict[int, Any] = {}

    @cached_property
    def key(self) -> TuningKey:
        """By the sizes that Inductor chose configs for. A user's kernel has only its integers."""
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

    @cached_property
    def configs(self) -> list[Config]:
        return [{n: spelled(v) for n, v in item.all_kwargs().items()} for item in self.allowed]

    def request(self, config: int) -> CapturedRequest | None:
        if config not in self._requests:
            try:
                self._requests[config] = intercept(partial(self._compile, config)).request
            except Uncapturable:
                self._requests[config] = None
        return self._requests[config]

    def runs(self, config: int) -> bool:
        try:
            self._launcher(config)
        except PASSED_OVER:
            return False
        return True

    @contextmanager
    def trial(self, config: int) -> Iterator[Callable[[], object]]:
        """What Inductor would restore is copied instead, as in its own benchmarks."""
        triton.set_allocator(_allocate)
        args, kwargs = self.autotuner.clone_args(*self.args, **self.kwargs)
        self.autotuner.reset_to_zero_args(*args, **kwargs)
        yield partial(self._launcher(config), *args, **kwargs, stream=self.stream)

    def finish(self, winner: int) -> None:
        self.autotuner.reset_to_zero_args(*self.args, **self.kwargs)

    def _compile(self, config: int) -> Any:
        return self.autotuner._precompile_config(self.allowed[config])

    def _launcher(self, config: int) -> Any:
        if config not in self._launchers:
            self._launchers[config] = self._compile(config).make_launcher()
        return self._launchers[config]


def install(provider: Provider) -> None:
    stock_init, stock_precompile = CachingAutotuner.__init__, CachingAutotuner.precompile

    def captured(autotuner: Any) -> bool:
        return not provider.skips(kernel_name(autotuner.fn))

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(self, *args, **kwargs)
        if self.device_props.type == "cuda" and (captured(self) or reachable(None)):
            self.configs = configs_of(self)
            stop_adding_configs(self)
            # Inductor reads a template's registers before it launches it.
            if self.heuristic_type != HeuristicType.TEMPLATE:
                self.run = partial(first_run, self, threading.Lock())

    def precompile(self: Any, *args: Any, **kwargs: Any) -> None:
        if "run" not in vars(self):
            stock_precompile(self, *args, **kwargs)

    def first_run(self: Any, lock: Any, *args: Any, stream: int, **kwargs: Any) -> Any:
        with lock:
            if "run" in vars(self):
                named = {name: value for name, value in kwargs.items() if name != "benchmark_run"}
                if len(self.configs or ()) > 1:
                    narrow(Race(self, args, named, stream))
                stock_precompile(self)
                del self.run
        return self.run(*args, stream=stream, **kwargs)

    def narrow(race: Race) -> None:
        if captured(race.autotuner):
            entrants = provider.narrow(race)
        else:
            entrants = [next(filter(race.runs, range(len(race.allowed))), 0)]
        race.autotuner.configs = [race.allowed[config] for config in entrants]
        if len(entrants) == 1:
            # The program may count on what the benchmarking would have zeroed.
            race.finish(entrants[0])

    CachingAutotuner.__init__, CachingAutotuner.precompile = __init__, precompile


def _allocate(size: int, alignment: int, stream: int | None) -> Any:
    """A kernel's scratch memory, as Inductor gives it at a real launch."""
    return torch.empty(size, dtype=torch.int8, device="cuda")
