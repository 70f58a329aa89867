"""Shows a source a typical device for its target, while a worker imports and compiles it.

Libraries query the device as they are imported, and some choose smaller tiles if it does not
answer.
"""

import importlib
import sys
from collections.abc import Callable
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any

from kbundle.hooks.patching import patch
from kbundle.hooks.watching import after_import
from kbundle.model.cards import attributes_of, torch_properties
from kbundle.model.devices import Profile

PROPERTIES = {
    "max_shared_mem": "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    "max_num_regs": "MAX_REGISTERS_PER_BLOCK",
    "multiprocessor_count": "MULTIPROCESSOR_COUNT",
    "warpSize": "WARP_SIZE",
    "sm_clock_rate": "CLOCK_RATE",
    "mem_clock_rate": "MEMORY_CLOCK_RATE",
    "mem_bus_width": "GLOBAL_MEMORY_BUS_WIDTH",
}


def triton_properties(attribute: Callable[[str], int]) -> dict[str, int]:
    return {name: attribute(drivers_name) for name, drivers_name in PROPERTIES.items()}


class Driver:
    """Stands in for Triton's driver."""

    def __init__(self, target: Any, profile: Profile) -> None:
        self.target, self.profile, self.utils = target, profile, self

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        return importlib.import_module("torch").device("cuda", 0)

    def get_device_properties(self, ordinal: int) -> dict[str, int]:
        return triton_properties(attributes_of(self.profile).__getitem__)


def install(target: Any, profile: Profile) -> None:
    from triton.runtime import driver

    driver.set_active(Driver(target, profile))
    _answer_torch()


@cache
def _answer_torch() -> None:
    """Once a source imports torch, answer torch's device queries from Triton's active driver."""
    after_import("torch", lambda: _answer(sys.modules["torch"].cuda))


def _answer(cuda: ModuleType) -> None:
    def properties(device: Any = None) -> SimpleNamespace:
        return torch_properties(sys.modules["triton"].runtime.driver.active.profile)

    # torch's own `get_device_name` and `get_device_capability` go through the last of these.
    patch(
        cuda,
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_device_properties=properties,
    )
