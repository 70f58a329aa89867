"""Lets kbundle narrow what `triton.autotune` benchmarks, and keeps its choices apart by card.

The first call with each key runs Triton's own code, on a copy of the autotuner, because the
autotuner stores the call's arguments where other threads would overwrite them. Later calls go
straight to the kernel.
"""

import copy
import sys
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from kbundle.hooks.patching import patch
from kbundle.jits.triton.driver import active_device
from kbundle.jits.triton.naming import kernel_name
from kbundle.jits.triton.tuned_calls import AutotunerCall, cannot_benchmark, function_of
from kbundle.model.devices import Profile
from kbundle.providers.captured.answers import Answers, PossibleWinners
from kbundle.runtime.devices.current import is_dry_run
from kbundle.system.frames import warn

_stock_run = Autotuner.run
_drivers = triton.runtime.driver
_PER_CALL_ATTRIBUTES = ("cache", "nargs", "_kbundle_alone", "_kbundle_possible_winners")


@dataclass
class _Choice:
    config: Any
    card: Profile | None = None
    possible_winners: PossibleWinners | None = None
    covered: set[Hashable] = field(default_factory=set)


@dataclass
class _Choices:
    """The configs chosen for one tuning key, by GPU."""

    shown: Any
    """The config that was put in the autotuner's `cache`. Any other there is the program's."""
    by_gpu: dict[int, _Choice] = field(default_factory=dict)

    def from_same_card(self, ordinal: int) -> _Choice | None:
        card = active_device().profile
        twin = next((c for c in list(self.by_gpu.values()) if c.card == card), None)
        return twin and self.by_gpu.setdefault(ordinal, twin)


class _State:
    def __init__(self, autotuner: Any) -> None:
        function = function_of(autotuner)
        self.kernel = kernel_name(function) if isinstance(function, JITFunction) else None
        self.names = frozenset(autotuner.arg_names)
        self.choices: dict[Hashable, _Choices] = {}
        self.possible_winners: PossibleWinners | None = None
        """The configs that could have won in place of the latest call's config."""

    def choice(self, key: Hashable, cached: Any, ordinal: int) -> _Choice | None:
        if cached is None:
            return None
        if (choices := self.choices.get(key)) is None or choices.shown is not cached:
            return _Choice(cached)
        return choices.by_gpu.get(ordinal) or choices.from_same_card(ordinal)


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
        if choice.possible_winners and (facts := _call_facts(named)) not in choice.covered:
            choice.possible_winners.cover(
                AutotunerCall(self, positional, kwargs, choice.possible_winners.configs)
            )
            choice.covered.add(facts)
        config = self.__dict__["best_config"] = choice.config
        state.possible_winners, meta = choice.possible_winners, config.all_kwargs()
        if config.pre_hook is not None:
            config.pre_hook(named | meta)
        return self.fn.run(*args, **kwargs, **meta)

    def prune_configs(self: Any, kwargs: dict[str, Any]) -> list[Any]:
        positional, state = self.nargs, _state(self)
        allowed = list(stock_prune(self, kwargs))
        if len(allowed) > 1 and "grid" in kwargs and (captured(state) or is_dry_run()):
            call = AutotunerCall(self, positional, kwargs, allowed)
            to_benchmark, possible_winners = (
                answers.narrow(call) if captured(state) else call.first_that_runs()
            )
            if len(to_benchmark) > 1 and cannot_benchmark(call.key.kernel):
                to_benchmark = [next(filter(call.runs, to_benchmark), to_benchmark[0])]
            if "_kbundle_possible_winners" in vars(self):
                self._kbundle_possible_winners = possible_winners and possible_winners.among(
                    allowed
                )
            elif possible_winners and "warmup" in kwargs:
                # This subclass has its own `run`, so kbundle will not see its later calls.
                possible_winners.reveal(call.key.kernel, len(possible_winners.configs))
            if "warmup" in kwargs and (self.user_defined_pre_hook or self.user_defined_post_hook):
                call.run_hooks(possible_winners.configs if possible_winners else ())
            if len(to_benchmark) == 1 and "warmup" in kwargs:
                call.finish(to_benchmark[0])
            allowed = [allowed[config] for config in to_benchmark]
        self._kbundle_alone = len(allowed) == 1 and (captured(state) or is_dry_run())
        return allowed

    def bench(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Before 3.9, Triton benchmarks a config even if it is the only one.
        alone = getattr(self, "_kbundle_alone", False)
        if alone and is_dry_run() and sys._getframe(1).f_globals is not stock_bench.__globals__:
            _warn_of_no_timings(type(self).__name__)
        return [0.0, 0.0, 0.0] if alone else stock_bench(self, *args, **kwargs)

    def check_disk_cache(self: Any, key: Any, configs: Any, benchmark: Any) -> bool:
        # Skip the disk cache, whose key needs a hash of Triton's library and a run of the
        # assembler.
        if not (captured(_state(self)) or is_dry_run()):
            return bool(stock_check_disk_cache(self, key, configs, benchmark))
        benchmark()
        return False

    def best_config(self: Any) -> Any:
        if "best_config" not in vars(self):
            raise AttributeError("best_config")
        if (
            (state := _state(self)).kernel
            and state.possible_winners
            and "_kbundle_possible_winners" not in vars(self)
        ):
            state.possible_winners.reveal(state.kernel, len(state.possible_winners.configs))
        return vars(self)["best_config"]

    watched = property(best_config, lambda self, config: vars(self).update(best_config=config))
    patch(Autotuner, ["best_config"], run=run, best_config=watched, prune_configs=prune_configs)
    patch(Autotuner, _bench=bench, check_disk_cache=check_disk_cache)


@cache
def _warn_of_no_timings(autotuner: str) -> None:
    """Warn once for each class of autotuner, which asks again for every config and key."""
    warn(
        "dry-timings",
        f"{autotuner} asks a dry run for timings, and there are none. If it keeps its choices on "
        "disk, give the workload a cache of its own in `env`.",
    )


def _state(autotuner: Any) -> _State:
    own = autotuner.__dict__
    state: _State = own.get("_kbundle") or own.setdefault("_kbundle", _State(autotuner))
    return state


def _first_call(autotuner: Any, key: Hashable, ordinal: int, args: Any, kwargs: Any) -> Any:
    state, own = _state(autotuner), copy.copy(autotuner)
    before = vars(own).copy()
    own.cache, own._kbundle_possible_winners = {}, None
    try:
        return _stock_run(own, *args, **kwargs)
    finally:
        for name, value in vars(own).items():
            if name not in _PER_CALL_ATTRIBUTES and before.get(name) is not value:
                vars(autotuner)[name] = value
        if config := own.cache.get(key):
            choices = state.choices.get(key)
            if choices is None or choices.shown is not autotuner.cache.get(key):
                choices = state.choices[key] = _Choices(config)
                autotuner.cache[key] = config
            choices.by_gpu[ordinal] = _Choice(
                config, active_device().profile, own._kbundle_possible_winners
            )
            state.possible_winners = own._kbundle_possible_winners


def _call_facts(named: dict[str, Any]) -> Hashable:
    """Return a key that is equal for calls that neither Triton nor a heuristic would tell apart."""
    return tuple((name, _facts(value)) for name, value in named.items() if name != "grid")


def _facts(value: Any) -> Hashable:
    if isinstance(value, tuple | list):
        return type(value), *map(_facts, value)
    if value is None or isinstance(value, int | float | str | triton.language.dtype):
        return repr(value)
    if hasattr(value, "data_ptr") and hasattr(value, "stride"):
        return str(value.dtype), tuple(value.shape), value.stride(), value.data_ptr() % 256
    return id(value) if isinstance(value, JITFunction) else object()
