"""The device that a source sees while a worker imports and compiles it: a typical one.

Libraries read it as they are imported, and some take smaller tiles if it does not answer.
"""

import importlib
import sys
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any

from kbundle.hooks.patching import patch
from kbundle.hooks.watching import after_import
from kbundle.model.devices import Profile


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
        return {
            "max_shared_mem": self.profile.max_shared,
            "multiprocessor_count": self.profile.sm_count,
            "max_num_regs": 65536,
            "warpSize": 32,
        }


def install(target: Any, profile: Profile) -> None:
    from triton.runtime import driver

    driver.set_active(Driver(target, profile))
    _answer_torch()


@cache
def _answer_torch() -> None:
    """Its public queries go to Triton's active driver, once a source imports it."""
    after_import("torch", lambda: _answer(sys.modules["torch"].cuda))


def _answer(cuda: ModuleType) -> None:
    def properties(device: Any = None) -> SimpleNamespace:
        profile = sys.modules["triton"].runtime.driver.active.profile
        return SimpleNamespace(
            name=profile.name,
            major=profile.sm // 10,
            minor=profile.sm % 10,
            multi_processor_count=profile.sm_count,
            shared_memory_per_block_optin=profile.max_shared,
            shared_memory_per_multiprocessor=profile.max_shared + 1024 * (profile.sm >= 80),
            warp_size=32,
        )

    # torch's own `get_device_name` and `get_device_capability` go through the last of these.
    patch(
        cuda,
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_device_properties=properties,
    )
