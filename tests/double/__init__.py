"""A CUDA driver with no GPU behind it, for the real cuda.bindings to run against.

It refuses what the driver refuses, logs what it is asked to launch, and reports as violations the
unsafe things that the driver lets pass. It runs no machine code: `Double.on_launch` plays kernels.
"""

from tests.double.control import FAULT, HANG, Copy, Double, Launch
from tests.double.gpus import A10, A100, B200, H100, L4, RTX5090, T4, Gpu
from tests.double.library import build, environment

__all__ = [
    "A10",
    "A100",
    "B200",
    "FAULT",
    "H100",
    "HANG",
    "L4",
    "RTX5090",
    "T4",
    "Copy",
    "Double",
    "Gpu",
    "Launch",
    "build",
    "environment",
]
