"""The GPUs that the double can pose as."""

from collections.abc import Sequence
from dataclasses import dataclass

KIB, MIB, GIB = 2**10, 2**20, 2**30
MAX_GPUS = 16
DRIVER_VERSION = 13050


@dataclass(frozen=True)
class Gpu:
    """A GPU model. `capability` is written as 90, and sizes are in bytes."""

    name: str
    capability: int
    sm_count: int
    shared_optin: int
    l2_size: int = 40 * MIB
    memory: int = 80 * GIB


T4 = Gpu("Tesla T4", 75, 40, 64 * KIB, 4 * MIB, 16 * GIB)
A100 = Gpu("NVIDIA A100-SXM4-80GB", 80, 108, 163 * KIB, 40 * MIB, 80 * GIB)
A10 = Gpu("NVIDIA A10", 86, 72, 99 * KIB, 6 * MIB, 24 * GIB)
L4 = Gpu("NVIDIA L4", 89, 58, 99 * KIB, 48 * MIB, 24 * GIB)
H100 = Gpu("NVIDIA H100 80GB HBM3", 90, 132, 227 * KIB, 50 * MIB, 80 * GIB)
B200 = Gpu("NVIDIA B200", 100, 148, 227 * KIB, 126 * MIB, 180 * GIB)
RTX5090 = Gpu("NVIDIA GeForce RTX 5090", 120, 170, 99 * KIB, 96 * MIB, 32 * GIB)


def describe(gpus: Sequence[Gpu]) -> str:
    """Returns the text that driver/control.c reads its GPUs from."""
    if len(gpus) > MAX_GPUS:
        raise ValueError(f"the double has room for {MAX_GPUS} GPUs, not {len(gpus)}")
    return "\n".join(
        f"{gpu.capability:d} {gpu.sm_count:d} {gpu.shared_optin:d} {gpu.l2_size:d} "
        f"{gpu.memory:d} {gpu.name}"
        for gpu in gpus
    )
