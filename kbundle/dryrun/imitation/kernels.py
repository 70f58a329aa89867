"""What an operator's registered kernels say of it."""

import functools
import re
from typing import Any

import torch

from kbundle.dryrun.traits import Traits

_ONE_DEVICE = re.compile(
    r"(add|b|badd?b)?mm|mv|dot|cat|stack|convolution|embedding|gather|index_select|scatter_?"
    r"|nll_loss_forward|native_(layer|batch|group)_norm"
)


@functools.cache
def is_composite(op: Any) -> bool:
    """Whether it is made of other operators."""
    return has_kernel(op.name(), "CompositeImplicitAutograd") and not has_kernel(op.name(), "CPU")


@functools.cache
def has_autocast_rule(op: Any) -> bool:
    """If so, autocast is off for its parts."""
    return has_kernel(op.name(), "AutocastCUDA")


def wants_one_device(traits: Traits) -> bool:
    """Whether it is known to refuse a mixture of devices."""
    return traits.pointwise or bool(_ONE_DEVICE.fullmatch(traits.name))


def has_kernel(name: str, key: str) -> bool:
    return bool(
        torch._C._dispatch_has_kernel(name)
        and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
    )


def has_python_body(op: Any, backend: str, *, generic: bool = True) -> bool:
    """Whether the kernel that `backend` would run was registered from Python.

    With `generic`, that may be one for all backends.
    """
    if not torch._C._dispatch_has_kernel(op.name()):
        return False
    kernels = torch._C._dispatch_dump(op.name())
    for key in (backend, "CompositeExplicitAutograd") if generic else (backend,):
        if found := re.search(rf"^{key}(?:\[alias\])?: registered at (.*?):\d+ ::", kernels, re.M):
            return not found[1].endswith((".cpp", ".cc", ".cxx", ".cu", ".h", ".hpp", ".cuh"))
    return False
