"""Lets kbundle narrow what `triton.autotune` benchmarks, and keeps its choices apart by card.

A key's first call is Triton's own, on a copy of the autotuner, since that keeps the call's
arguments where other threads would overwrite them. Later calls go straight to the kernel.
"""

import copy
import sys
import warnings
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from kbundle.hooks.patching import patch
from kbundle.jits.triton.driver import active_device
from kbundle.jits.triton.naming import kernel_name
from kbundle.jits.triton.tuned_calls import AutotunerCall, cannot_benchmark, function_of
from kbundle.model.devices import Profile
from kbundle.providers.captured.answers import Answers, Rivals
from kbundle.runtime.devices.current import is_dry_run

_stock_run = Autotuner.run
_drivers = triton.runtime.driver
_OWN_TO_A_CALL = ("cache", "nargs", "_kbundle_alone", "_kbundle_rivals")


@dataclass
class _Choice:
    config: Any
    card: Profile | None = None
    rivals: Rivals | None = None
    covered: set[Hashable] = field(default_factory=set)


@dataclass
class _Choices:
    """For one key."""

    shown: Any
    """The config in the autotuner's `cache`. If another is there, the program has put it."""
    by_gpu: dict[int, _Choice] = field(default_factory=dict)

    def of_a_twin(self, ordinal: int) -> _Choice | None:
        card = active_device().profile
        twin = next((c for c in list(self.by_gpu.values()) if c.card == card), None)
        return twin and self.by_gpu.setdefault(ordinal, twin)


class _State:
    def __init__(self, autotuner: Any) -> None:
        function = function_of(autotuner)
        self.kernel = kernel_name(function) if isinstance(function, JITFunction) else None
        self.names = frozenset(autotuner.arg_names)
        self.choices: dict[Hashable, _Choices] = {}
        self.rivals: Rivals | None = None
        """Those of the latest call's config."""

    def choice(self, key: Hashable, cached: Any, ordinal: int) -> _Choice | None:
        if cached is None:
            return None
        if (choices := self.choices.get(key)) is None or choices.shown is not cached:
            return _Choice(cached)
        return choices.by_gpu.get(ordinal) or choices.of_a_twin(ordinal)


def install(answers: Answers) -> None:
    stock_prune, stock_bench = Autotuner.prune_configs, Autotuner._bench
    stock_check_disk_cache = Autotuner.check_disk_cache

    def captured(state: _State) -> bool:
        return state.kernel is not None and not answers.skips(state.kernel)

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(self.configs) < 2 or not captured(state := _state(self)):
            return _stock_run(self, *args, **kwargs)
        positional = dict(zip(self.arg_names, args, strict=False))
        named = positional | kwargs
        key = (
            *[named[name] for name in self.keys if name in named and name in state.names],
            *[str(v.dtype) for n, v in named.items() if hasattr(v, "dtype") and n in state.names],
        )
        ordinal = (_drivers._active or _drivers.active).get_current_device()
        if (choice := state.choice(key, self.cache.get(key), ordinal)) is None:
            return _first_call(self, key, ordinal, args, kwargs)
        if choice.rivals and (facts := _call_facts(named)) not in choice.covered:
            choice.rivals.cover(AutotunerCall(self, positional, kwargs, choice.rivals.configs))
            choice.covered.add(facts)
        config = self.__dict__["best_config"] = choice.config
        state.rivals, meta = choice.rivals, config.all_kwargs()
        if config.pre_hook is not None:
            config.pre_hook(named | meta)
        return self.fn.run(*args, **kwargs, **meta)

    def prune_configs(self: Any, kwargs: dict[str, Any]) -> list[Any]:
        positional, state = self.nargs, _state(self)
        allowed = list(stock_prune(self, kwargs))
        if len(allowed) > 1 and "grid" in kwargs and (captured(state) or is_dry_run()):
            call = AutotunerCall(self, positional, kwargs, allowed)
            entrants, rivals = answers.narrow(call) if captured(state) else call.first_that_runs()
            if len(entrants) > 1 and cannot_benchmark(call.key.kernel):
                entrants = [next(filter(call.runs, entrants), entrants[0])]
            if "_kbundle_rivals" in vars(self):
                self._kbundle_rivals = rivals and rivals.among(allowed)
            elif rivals and "warmup" in kwargs:
                # A subclass with a `run` of its own, whose later calls are out of sight.
                rivals.reveal(call.key.kernel, len(rivals.configs))
            if "warmup" in kwargs and (self.user_defined_pre_hook or self.user_defined_post_hook):
                call.rehearse(rivals.configs if rivals else ())
            if len(entrants) == 1 and "warmup" in kwargs:
                call.finish(entrants[0])
            allowed = [allowed[config] for config in entrants]
        self._kbundle_alone = len(allowed) == 1 and (captured(state) or is_dry_run())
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
        if not (captured(_state(self)) or is_dry_run()):
            return bool(stock_check_disk_cache(self, key, configs, benchmark))
        benchmark()
        return False

    def best_config(self: Any) -> Any:
        if "best_config" not in vars(self):
            raise AttributeError("best_config")
        if (state := _state(self)).kernel and state.rivals and "_kbundle_rivals" not in vars(self):
            state.rivals.reveal(state.kernel, len(state.rivals.configs))
        return vars(self)["best_config"]

    watched = property(best_config, lambda self, config: vars(self).update(best_config=config))
    patch(Autotuner, ["best_config"], run=run, best_config=watched, prune_configs=prune_configs)
    patch(Autotuner, _bench=bench, check_disk_cache=check_disk_cache)


def _state(autotuner: Any) -> _State:
    own = autotuner.__dict__
    state: _State = own.get("_kbundle") or own.setdefault("_kbundle", _State(autotuner))
    return state


def _first_call(autotuner: Any, key: Hashable, ordinal: int, args: Any, kwargs: Any) -> Any:
    state, own = _state(autotuner), copy.copy(autotuner)
    before = vars(own).copy()
    own.cache, own._kbundle_rivals = {}, None
    try:
        return _stock_run(own, *args, **kwargs)
    finally:
        for name, value in vars(own).items():
            if name not in _OWN_TO_A_CALL and before.get(name) is not value:
                vars(autotuner)[name] = value
        if config := own.cache.get(key):
            choices = state.choices.get(key)
            if choices is None or choices.shown is not autotuner.cache.get(key):
                choices = state.choices[key] = _Choices(config)
                autotuner.cache[key] = config
            choices.by_gpu[ordinal] = _Choice(config, active_device().profile, own._kbundle_rivals)
            state.rivals = own._kbundle_rivals


def _call_facts(named: dict[str, Any]) -> Hashable:
    """Equal for two calls that neither Triton nor a heuristic would tell apart."""
    return tuple((name, _facts(value)) for name, value in named.items() if name != "grid")


def _facts(value: Any) -> Hashable:
    if isinstance(value, tuple | list):
        return type(value), *map(_facts, value)
    if value is None or isinstance(value, int | float | str | triton.language.dtype):
        return repr(value)
    if hasattr(value, "data_ptr") and hasattr(value, "stride"):
        return str(value.dtype), tuple(value.shape), value.stride(), value.data_ptr() % 256
    return id(value) if isinstance(value, JITFunction) else object()
