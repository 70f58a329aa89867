"""Adapts TileLang's autotuner, which compiles each config and times it on generated inputs."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import torch
from tilelang.autotuner import tuner as stock
from tilelang.autotuner.param import AutotuneResult

from kbundle.hooks.patching import patch
from kbundle.jits.names import name_of
from kbundle.jits.tilelang import NAME, releases
from kbundle.jits.traced import (
    finished,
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
from kbundle.providers.captured.answers import Answers
from kbundle.runtime.devices.current import current_device, is_dry_run
from kbundle.tuning.timed_race import Refused


class _Call:
    """A `TunedCall` of TileLang's autotuner."""

    jit = NAME

    def __init__(self, tuner: Any) -> None:
        self._tuner, self.device = tuner, current_device().profile
        self.target = Target.native(self.device.sm)
        self._compile, _ = tuner._ensure_jit_functions()
        self._kernels: dict[int, Any] = {}
        self._inputs: dict[str, Any] = {}
        self._checked: set[int] = set()
        self._state = stock._BenchmarkWorkerState()

    @cached_property
    def key(self) -> TuningKey:
        function = _function(self._tuner)
        around = inspect.getclosurevars(function).nonlocals.items()
        simple = {name: value for name, value in around if isinstance(value, int | float | str)}
        return tuning_key(name_of(function), dict(_flattened(simple | _given(self._tuner))))

    @cached_property
    def configs(self) -> list[Config]:
        return [{n: spelled(v) for n, v in each.items()} for each in self._tuner.configs]

    @property
    def stream(self) -> int:
        return int(torch.cuda.current_stream().cuda_stream)

    def wanted(self, config: int) -> Specialization | None:
        with ignoring_config_errors():
            found: Specialization = self.kernel(config).kbundle_wanted
            return found
        return None

    def runs(self, config: int) -> bool:
        with ignoring_config_errors():
            return finished(self.kernel(config)) is not None
        return False

    @contextmanager
    def trial(self, config: int) -> Iterator[Callable[[], object]]:
        kernel = finished(self.kernel(config))
        # Configs that take the same tensors share them.
        shapes = str(kernel.params)
        if config not in self._checked:
            self._inputs.setdefault(shapes, self._check(kernel))
            self._checked.add(config)
        yield partial(kernel, *self._inputs[shapes])

    def kernel(self, config: int) -> Any:
        if config not in self._kernels:
            given = releases.compile_arguments(self._tuner.configs[config])
            with setting(probing, True):
                self._kernels[config] = self._compile(**given)
        return self._kernels[config]

    def _check(self, kernel: Any) -> Any:
        """Have the tuner make inputs and check the kernel against the program's reference.

        Returns the inputs. Raises Refused if the check fails.
        """

        def untimed(**options: Any) -> Any:
            (profiler := kernel.get_profiler(**options)).do_bench = lambda *_, **__: math.nan
            return profiler

        try:
            options = {"benchmark_state": self._state, **releases.no_early_stop()}
            self._tuner._benchmark_target(SimpleNamespace(get_profiler=untimed), 0, 0, **options)
        except AssertionError as error:
            raise Refused(f"fails the program's check: {error!s:.200}") from None
        return self._state.jit_input_tensors


def install(answers: Answers) -> None:
    stock_run = stock.AutoTuner.run

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_taken = not answers.skips(name := name_of(_function(self)))
        if not (is_taken or is_dry_run()):
            return stock_run(self, *args, **kwargs)
        if callable(self.configs):
            positional, keywords = self._kernel_parameters
            self.configs = self.configs(*positional, **dict(keywords))
        # The tuner's cached results hold machine code, which would bypass capture.
        releases.turn_off_caches(self)
        if not self.configs or _given(self).keys() & self.configs[0].keys():
            return stock_run(self, *args, **kwargs)
        call = _Call(self)
        running = filter(call.runs, range(len(self.configs)))
        to_benchmark, possible_winners = (
            answers.narrow(call) if is_taken else ([next(running, 0)], None)
        )
        if len(to_benchmark) > 1:
            # Raise any miss here, since the tuner would mistake it for a config that does not
            # compile.
            call.runs(to_benchmark[0])
            self.configs = [self.configs[config] for config in to_benchmark]
            return stock_run(self, *args, **{**kwargs, "enable_grouped_compile": False})
        # A program that runs the tuner itself may go on to compile with the config that it is told.
        count = sum(map(call.runs, possible_winners.configs if possible_winners else ()))
        if possible_winners and count > 1 and not self._kernel_parameters:
            possible_winners.reveal(name, count)
        config = dict(self.configs[to_benchmark[0]])
        kernel = call.kernel(to_benchmark[0]).update_tuner_result(math.nan, config, math.nan)
        source = kernel.get_kernel_source()
        return AutotuneResult(math.nan, config, math.nan, source, kernel.prim_func, kernel)

    patch(stock.AutoTuner, run=run)


def _function(tuner: Any) -> Any:
    return inspect.unwrap(getattr(tuner.fn, "orig_func", tuner.fn))


def _given(tuner: Any) -> dict[str, Any]:
    """Return the arguments of a decorated function's call, with each tensor described."""
    if not tuner._kernel_parameters:
        return {}
    positional, keywords = tuner._kernel_parameters
    return dict(zip(tuner._function_parameters, positional, strict=False)) | dict(keywords)


def _flattened(facts: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in facts.items():
        if isinstance(value, tuple) and value[:1] == ("tensor",):
            yield from tensor_facts(name, *value[1:]).items()
        else:
            yield name, value
