"""Answers what a kernel asks of the device as it compiles in a worker, and keeps each answer."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import astuple
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from kbundle.compiler.triton.device import PROPERTIES
from kbundle.model.cards import attributes_of
from kbundle.model.devices import typical_device
from kbundle.model.lazy import Lazy
from kbundle.model.specializations import Specialization

_NOT_IN_A_PROFILE = re.compile("CLOCK|BUS")
_ARCH = re.compile(r"\boptions\b.*\barch\b", re.DOTALL)
"""Matches code that may read the architecture from the compiler's options, bypassing the driver."""


class Driver:
    def __init__(self, target: Any, wanted: Specialization) -> None:
        self.utils, self.asked = self, dict[str, int]()
        self.used_device_ordinal = False
        self._answers = attributes_of(typical_device(target.arch)) | dict(wanted.asked)
        self._target, self._runs_on_one_capability = target, wanted.target.suffix == "a"

    def get_current_device(self) -> int:
        self.used_device_ordinal = True
        return 0

    def get_device_properties(self, ordinal: int) -> Mapping[str, int]:
        self.used_device_ordinal = True
        return Lazy(PROPERTIES, lambda name: self._ask(PROPERTIES[name]))

    def get_device_capability(self, ordinal: int | None = None) -> tuple[int, int]:
        if self._runs_on_one_capability:
            return divmod(int(self._target.arch), 10)
        return self._ask("COMPUTE_CAPABILITY_MAJOR"), self._ask("COMPUTE_CAPABILITY_MINOR")

    def get_current_target(self) -> Any:
        ask, target = self.get_device_capability, self._target

        class Watched(GPUTarget):  # type: ignore[misc]
            def __getattribute__(self, name: str) -> Any:
                if name in ("arch", "__dict__"):
                    ask()
                return super().__getattribute__(name)

            def __eq__(self, other: object) -> bool:
                return isinstance(other, GPUTarget) and astuple(self) == astuple(other)

            __hash__ = GPUTarget.__hash__

        return Watched(*astuple(target))

    def _ask(self, name: str) -> int:
        if _NOT_IN_A_PROFILE.search(name):
            raise LookupError(f"the device's {name} differs between cards that share a bundle")
        return self.asked.setdefault(name, self._answers[name])


def answer(target: Any, wanted: Specialization, texts: Iterable[str]) -> Driver:
    """Make a `Driver` for this compile the active one until the next job, and return it."""
    driver.set_active(active := Driver(target, wanted))
    if any(map(_ARCH.search, texts)):
        active.get_device_capability()
    return active
