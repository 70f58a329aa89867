"""Lists all the configs of a generated kernel, before any is compiled or timed."""

import copy
import math
from collections.abc import Callable
from typing import Any

from torch._inductor.runtime.hints import HeuristicType

from kbundle.jits.inductor.questions import asking, microseconds, timing
from kbundle.jits.triton.tuned_calls import cannot_benchmark
from kbundle.model.winners import Decision, TuningKey
from kbundle.providers.captured.answers import Answers

_SWITCHED_OFF = {
    "dynamic_scale_rblock": False,
    "coordinate_descent_tuning": False,
    "combo_tuning_groups": None,
}
_SMALLEST_HALVED = 128
_MOST_REGISTERS = 255


class Search:
    """Replaces Inductor's searches for a config, whose paths depend on their timings."""

    def __init__(self, autotuner: Any) -> None:
        meta = autotuner.inductor_meta
        self._autotuner, self._configs = autotuner, autotuner.configs
        self._switches = {name: meta[name] for name in _SWITCHED_OFF if name in meta}
        is_fixed = autotuner.heuristic_type.name in ("TEMPLATE", "USER_AUTOTUNE", "FIXED")
        descends = meta.get("coordinate_descent_tuning") and not is_fixed
        self.is_on = bool(descends or meta.get("combo_tuning_groups"))
        self._option = "coordinate_descent_tuning" if descends else "combo_kernels_autotune"
        autotuner.configs = _with_halves(autotuner)
        meta.update(_SWITCHED_OFF)

    def restore(self) -> None:
        """Put the autotuner back as Inductor made it."""
        autotuner = self._autotuner
        autotuner.configs = None if autotuner.compile_results else self._configs
        for name in _SWITCHED_OFF:
            autotuner.inductor_meta.pop(name)
        autotuner.inductor_meta.update(self._switches)

    def decide(
        self,
        answers: Answers,
        key: TuningKey,
        precompile: Callable[[], None],
        args: Any,
        kwargs: Any,
    ) -> Any:
        """Return the config at which Inductor's search ends, or None until that is tuned."""
        question = asking("search", key.kernel, [vars(key)], {"searched": False}, self._option)
        if (decision := answers.decide(question)) is None:
            if cannot_benchmark(key.kernel):
                return None
            with timing():
                answers.decide(question, decision := self._run(precompile, args, kwargs))
        if not decision.timings:
            return None
        found = copy.deepcopy(self._configs[0])
        found.kwargs = {name: v for name, v in decision.config.items() if not hasattr(found, name)}
        vars(found).update({n: v for n, v in decision.config.items() if n not in found.kwargs})
        return found

    def _run(self, precompile: Callable[[], None], args: Any, kwargs: Any) -> Decision:
        """Run the search, by the steps that the autotuner's own `run` takes before it launches."""
        autotuner, meta = self._autotuner, self._autotuner.inductor_meta
        self.restore()
        precompile()
        if len(autotuner.launchers) > 1:
            autotuner.autotune_to_one_config(*args, **kwargs)
        (launcher,) = autotuner.launchers
        start = launcher.config
        if meta.get("combo_tuning_groups"):
            launcher = autotuner._combo_sequential_autotune(launcher, *args, **kwargs)
        if meta.get("coordinate_descent_tuning"):
            launcher = autotuner.coordinate_descent_tuning(launcher, *args, **kwargs)
        known = autotuner.coordesc_tuner.lookup_in_cache
        best = known(launcher.config) or autotuner.bench(launcher, *args, **kwargs)
        meta.update(_SWITCHED_OFF)
        autotuner.launchers, autotuner.compile_results = [], []
        config = {n: v for n, v in launcher.config.all_kwargs().items() if v is not None}
        return Decision(
            config, microseconds({"best": best, "default": known(start)}) or {"best": 0}
        )


def _with_halves(autotuner: Any) -> list[Any]:
    """Return Inductor's own configs, and then any with half the reduction block that it might add.

    Inductor adds such a config after reading a register count, from code that a bundle may lack.
    """
    configs = list(autotuner.configs)
    if _may_scale(autotuner):
        for halved in filter(None, [_halved(autotuner, config) for config in configs]):
            if all(halved.all_kwargs() != config.all_kwargs() for config in configs):
                configs.append(halved)
    return configs


def _may_scale(autotuner: Any) -> bool:
    meta = autotuner.inductor_meta
    return bool(
        autotuner.heuristic_type == HeuristicType.REDUCTION
        and autotuner.size_hints
        and autotuner.device_props.major >= 8
        and meta.get("dynamic_scale_rblock", True)
        and not meta.get("deterministic")
        and not meta.get("persistent_reduction")
    )


def _halved(autotuner: Any, config: Any) -> Any:
    """Return the config with half its largest reduction block, if that could help.

    It cannot if the launch fills the device at most once, however many registers it takes.
    """
    device = autotuner.device_props
    blocks = {name: size for name, size in config.kwargs.items() if name.startswith("R")}
    registers = _MOST_REGISTERS * 32 * config.num_warps
    resident = max(device.regs_per_multiprocessor // registers, 1) * device.multi_processor_count
    launched = -(-autotuner.size_hints["x"] // config.kwargs.get("XBLOCK", 1))
    if math.prod(blocks.values()) < _SMALLEST_HALVED or launched <= resident:
        return None
    largest = max(blocks, key=blocks.__getitem__)
    if blocks[largest] // 2 < (autotuner.inductor_meta.get("min_rblock") or 1):
        return None
    halved = copy.deepcopy(config)
    halved.kwargs[largest] //= 2
    return halved
