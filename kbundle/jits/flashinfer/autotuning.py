"""Runs every tactic that FlashInfer's autotuner could have chosen, so that all of them ship.

In a dry run the autotuner's timings are made up, so its winner proves nothing. Its race runs every
tactic, but only on the shapes that it tunes for. So each later call is repeated with every tactic
that could have won.
"""

import sys
from collections import defaultdict
from contextlib import suppress
from typing import Any

from kbundle.hooks.patching import patch

MODULE = "flashinfer.autotuner"


def install() -> None:
    tuner = sys.modules[MODULE].AutoTuner
    stock_choose, stock_profile = tuner.choose_one, tuner._profile_single_kernel
    raced: defaultdict[tuple[str, type], dict[str, Any]] = defaultdict(dict)
    """By operation and kind of runner, the tactics that ran in a race."""
    operations: list[str] = []
    covered: set[object] = set()

    def profile(self: Any, runner: Any, inputs: Any, tactic: Any, *args: Any, **kwargs: Any) -> Any:
        time = stock_profile(self, runner, inputs, tactic, *args, **kwargs)
        for operation in operations[-1:]:
            raced[operation, type(runner)][repr(tactic)] = tactic
        return time

    def choose_one(
        self: Any, custom_op: str, runners: Any, tuning_config: Any, inputs: Any, **kwargs: Any
    ) -> Any:
        operations.append(custom_op)
        try:
            chosen = stock_choose(self, custom_op, runners, tuning_config, inputs, **kwargs)
        finally:
            operations.pop()
        call = custom_op, *map(_kind_of, inputs)
        for runner in runners:
            for name, tactic in [*raced[custom_op, type(runner)].items()]:
                if (tactic_key := (call, type(runner), name)) not in covered:
                    covered.add(tactic_key)
                    # A tactic that refuses this call was raced for other shapes, and cannot win it.
                    with suppress(RuntimeError, ValueError, AssertionError, LookupError):
                        runner(inputs, tactic=tactic, **kwargs)
        return chosen

    patch(tuner, choose_one=choose_one, _profile_single_kernel=profile)


def _kind_of(value: Any) -> object:
    if hasattr(value, "stride"):
        return tuple(value.shape), value.stride(), value.dtype
    return value if isinstance(value, bool | int | str) else type(value)
