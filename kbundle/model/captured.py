"""What a recipe says of captured kernels, and what a device asks of their code."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from kbundle.model.cards import attributes_of
from kbundle.model.code import Variant
from kbundle.model.devices import Profile
from kbundle.model.records import Record, stored
from kbundle.model.specializations import Specialization

EVIDENCE = "kbundle"
"""The key in a Triton kernel's metadata for the digests of its language, IR and back end."""


@dataclass(frozen=True)
class CaptureSettings(Record):
    """The recipe's `[capture]` table."""

    skip: tuple[str, ...] = ()
    untuned: str = "all"
    generic: bool = False
    generic_pointers: bool = field(default=False, metadata=stored(sparse=True))
    """Whether `generic` is "all"."""
    host_code: bool = field(default=False, metadata=stored(sparse=True))

    def skips(self, kernel: str) -> bool:
        return any(fnmatchcase(kernel, pattern) for pattern in self.skip)


@dataclass(frozen=True)
class Shortage:
    """What code needs more of than a device has."""

    resource: str
    needed: int
    limit: int


def shortage(variant: Variant, device: Profile) -> Shortage | None:
    """The tests that a JIT makes when it loads a kernel."""
    function, columns = variant.function, (variant.metadata or {}).get("tmem_size") or 0
    threads = function.block[0] if function.block else 0
    needs = [
        Shortage("shared memory", function.dynamic_shared, device.max_shared),
        Shortage("tensor memory", columns, 576 if device.sm == 107 else 512),
        Shortage("threads", threads, min(function.threads_that_fit, 1024)),
    ]
    return next((need for need in needs if need.needed > need.limit), None)


def evidence_of(variant: Variant) -> list[str] | None:
    return (variant.metadata or {}).get(EVIDENCE)


def answers_alike(made: Specialization, device: Profile) -> bool:
    """Whether the device would give the answers that shaped the code."""
    return not made.asked or made.asked.items() <= attributes_of(device).items()
