"""`torch.distributed` with one process, over gloo whatever backend the program names."""

import functools
import inspect
from typing import Any

import torch

from kbundle.dryrun.errors import refuse
from kbundle.dryrun.imitation import memory
from kbundle.dryrun.traits import tensors_in
from kbundle.hooks.patching import patch


def install() -> None:
    if not torch.distributed.is_available():
        return
    c10d = torch.distributed.distributed_c10d
    patch(torch.distributed, is_nccl_available=lambda: True)
    patch(c10d, _new_process_group_helper=_over_gloo(c10d._new_process_group_helper))


def _over_gloo(new_group: Any) -> Any:
    @functools.wraps(new_group)
    def new_gloo_group(*args: Any, **kwargs: Any) -> Any:
        named = inspect.signature(new_group).bind(*args, **kwargs).arguments
        if "nccl" not in named["backend"] and named["backend"] != "undefined":
            return new_group(**named)
        if (size := named["group_size"]) > 1:
            refuse(f"join {size} processes by NCCL, since it has one device")
        gloo = torch.distributed.Backend("gloo")
        return new_group(**named | {"backend": gloo, "backend_options": None, "device_id": None})

    return new_gloo_group


def run_collective(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Its first argument is what it writes, and any other tensors are what it copies there."""
    if op is torch.ops.c10d.barrier.default:
        args = (args[0], args[1], [], *args[3:])
    result = op(*args, **kwargs)
    if sources := list(tensors_in(args[1:])):
        real = all(map(memory.is_real, sources))
        for tensor in tensors_in(args[:1]):
            memory.set_real(tensor, real)
    return result
