"""The configs of a generated kernel, all known before any is compiled or timed."""

import copy
import math
from typing import Any

from torch._inductor.runtime.hints import HeuristicType

_SMALLEST_HALVED = 128
_MOST_REGISTERS = 255


def configs_of(autotuner: Any) -> list[Any]:
    """Inductor's own, and then those with half the reduction block that it might add.

    It adds one after reading a config's register count, from code that a bundle need not have.
    """
    configs = list(autotuner.configs)
    if _may_scale(autotuner):
        for halved in filter(None, [_halved(autotuner, config) for config in configs]):
            if all(halved.all_kwargs() != config.all_kwargs() for config in configs):
                configs.append(halved)
    return configs


def stop_adding_configs(autotuner: Any) -> None:
    """The searches go wherever their timings lead, so no bundle could hold what they try."""
    autotuner.inductor_meta.update(
        dynamic_scale_rblock=False, coordinate_descent_tuning=False, combo_tuning_groups=None
    )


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
    """None if the launch fills the device no more than once, however many registers it takes."""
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
