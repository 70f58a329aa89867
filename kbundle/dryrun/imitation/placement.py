"""Which side a new tensor belongs on.

torch's C++ takes every tensor for a host one, and asks for "cpu" when it means "beside this one".
So the Python call that is under way says what "cpu" means, and the operators below it look here.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from kbundle.dryrun.errors import refuse

T = TypeVar("T")

CUDA = torch.device("cuda", 0)
HOST = torch.device("cpu")


class _Placement(threading.local):
    call: bool | None = None
    """Whether the Python call under way gives "cuda" tensors. None if C++ is calling."""
    latest = False
    """Whether the latest operator did. In a backward pass, a factory follows it."""


placement = _Placement()


def placed(cuda: bool | None, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    outer, placement.call = placement.call, cuda
    try:
        return function(*args, **kwargs)
    finally:
        placement.call = outer


def parse_device(spelling: Any) -> Any:
    """A `torch.device`. A number is a GPU's, which the CPU build of torch would not accept."""
    if isinstance(spelling, torch.device):
        return spelling
    with torch._C.DisableTorchFunction():
        return torch.device("cuda", spelling) if type(spelling) is int else torch.device(spelling)


def names_cuda(spelling: Any) -> bool:
    device = parse_device(spelling)
    if device.type == "cuda":
        check_index(device.index)
    return bool(device.type == "cuda")


def check_index(index: int | None) -> None:
    if index is not None and index > 0:
        refuse(f"use cuda:{index}, since it has one device")


def is_faking() -> bool:
    """Whether torch is tracing with fake tensors, which can be on "cuda" without our help."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
