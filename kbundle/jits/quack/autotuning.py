"""Adapts quack's autotuner, which times a plain function that may launch any kernels."""

import copy
import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any

import torch

from kbundle.hooks.patching import patch
from kbundle.jits.cute import NAME
from kbundle.jits.cute.launching import Reached, loading_only
from kbundle.jits.names import name_of
from kbundle.jits.traced import (
    ignoring_config_errors,
    probing,
    setting,
    spelled,
    tensor_facts,
    tuning_key,
)
from kbundle.model.specializations import Specialization
from kbundle.model.targets import Target
from kbundle.model.winners import Config, TuningKey
from kbundle.providers.captured.answers import Answers, Mode
from kbundle.runtime.devices.current import current_device, is_dry_run

_arguments: ContextVar[tuple[Any, Any]] = ContextVar("arguments")


class _Call:
    """A `TunedCall` of quack's autotuner. It works on copies of the program's tensors."""

    jit = NAME

    def __init__(self, tuner: Any, allowed: Sequence[Any], args: Any, kwargs: Any) -> None:
        self._tuner, self._allowed, self._args, self._kwargs = tuner, allowed, args, kwargs
        self.device = current_device().profile
        self.target = Target.native(self.device.sm)
        self._wanted: dict[int, Specialization | None] = {}

    @cached_property
    def key(self) -> TuningKey:
        named = dict(zip(self._tuner.arg_names, self._args, strict=False)) | self._kwargs
        facts = {name: self._kwargs[name] for name in self._tuner.keys if name in self._kwargs}
        for name, value in named.items():
            if isinstance(value, torch.Tensor):
                facts |= tensor_facts(name, value.dtype, value.shape, value.stride())
        return tuning_key(_name(self._tuner), facts)

    @cached_property
    def configs(self) -> list[Config]:
        return [dict(_flattened(config.all_kwargs())) for config in self._allowed]

    @property
    def stream(self) -> int:
        return int(torch.cuda.current_stream().cuda_stream)

    def wanted(self, config: int) -> Specialization | None:
        """Return the first kernel that a config launches, which represents all of its kernels."""
        if config not in self._wanted:
            self._wanted[config] = None
            try:
                with ignoring_config_errors(), setting(probing, True):
                    self._launch(config)
            except Reached as reached:
                self._wanted[config] = reached.wanted
        return self._wanted[config]

    def runs(self, config: int) -> bool:
        with ignoring_config_errors(), setting(loading_only, True):
            self._launch(config)
            return True
        return False

    @contextmanager
    def trial(self, config: int) -> Iterator[Callable[[], object]]:
        yield partial(self._launch, config)

    @cached_property
    def _copies(self) -> tuple[list[Any], dict[str, Any]]:
        return [*map(_copy, self._args)], {name: _copy(v) for name, v in self._kwargs.items()}

    def _launch(self, config: int) -> object:
        args, kwargs = self._copies
        return self._tuner.fn(*args, **kwargs, **self._allowed[config].all_kwargs())


def install(answers: Answers) -> None:
    kind = sys.modules["quack.autotuner"].Autotuner
    stock_call, stock_prune, stock_check = kind.__call__, kind.prune_configs, kind.check_disk_cache

    def is_taken(tuner: Any) -> bool:
        return not answers.skips(_name(tuner)) and answers.mode is not Mode.OFF

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        with setting(_arguments, (args, kwargs)):
            result = stock_call(self, *args, **kwargs)
        # Two calls with the same key of quack's may still launch different kernels.
        if possible_winners := getattr(self.best_config, "kbundle_possible_winners", None):
            possible_winners.cover(call := _Call(self, possible_winners.configs, args, kwargs))
            for config in range(len(possible_winners.configs)):
                call.runs(config)
        return result

    def prune_configs(self: Any, kwargs: Any) -> list[Any]:
        """Return the list that the benchmark will use, which `check_disk_cache` may shorten."""
        self.cache_results = self.cache_results or is_dry_run() or is_taken(self)
        return list(stock_prune(self, kwargs))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def check_disk_cache(self: Any, key: Any, allowed: list[Any], benchmark: Any) -> None:
        call = _Call(self, [*allowed], *_arguments.get())
        if is_taken(self):
            to_benchmark, possible_winners = answers.narrow(call)
        elif is_dry_run():
            to_benchmark, possible_winners = [next(filter(call.runs, range(len(allowed))), 0)], None
        else:
            stock_check(self, key, allowed, benchmark)
            return
        if len(to_benchmark) > 1:
            allowed[:] = [allowed[config] for config in to_benchmark]
            benchmark()
            return
        chosen = self.cache[key] = copy.copy(allowed[to_benchmark[0]])
        chosen.kbundle_possible_winners = possible_winners and possible_winners.among(allowed)
        self.configs_timings, self.bench_time = {chosen: [float("nan")] * 3}, 0

    patch(kind, __call__=__call__, prune_configs=prune_configs, check_disk_cache=check_disk_cache)


def _name(tuner: Any) -> str:
    return name_of(inspect.unwrap(tuner.fn))


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _flattened(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            yield from _flattened(vars(value))
        else:
            yield name, spelled(value)
