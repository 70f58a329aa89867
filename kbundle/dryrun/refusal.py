"""Stops a program at its first use of CUDA, where the stand-in libraries cannot be loaded.

A program that keeps its tensors on the host or on `meta` keeps running. A program that asks whether
there is a GPU is told yes, as in production, so that it does not take its CPU path. torch, Triton
and kbundle are told no, so that they do not start CUDA themselves.
"""

import multiprocessing
import os
import re
import sys
from functools import wraps
from itertools import islice
from traceback import walk_stack, walk_tb
from types import FrameType
from typing import Any, NoReturn

import torch

from kbundle.dryrun import errors
from kbundle.dryrun.building import CannotBuild
from kbundle.hooks.patching import patch
from kbundle.model.errors import DryRunError

_MACHINERY = ("torch", "triton", "kbundle")
_INTERMEDIARIES = ("torch.cuda", "torch.accelerator", __name__)
"""Modules that ask about the GPU on behalf of their caller."""


def install(reason: CannotBuild, gpus: int) -> None:
    cause = f"this uses CUDA, and the dry run cannot stand in for it: {reason.cause}"
    message = f"{cause} {reason.fix}"

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        _stop(cause, reason.fix)

    def start_cuda() -> NoReturn:
        if _is_intermediary(sys._getframe(1)) and not _program_asks():
            # Inductor looks for a GPU in this way even for a graph on the host, and catches this.
            raise RuntimeError(message)
        _stop(cause, reason.fix)

    def init_process_group(backend: Any = None, *args: Any, **kwargs: Any) -> Any:
        if "nccl" in str(backend).lower():
            _stop(cause, reason.fix)
        return stock_init(backend, *args, **kwargs)

    def explain(kind: Any, error: BaseException, trace: Any) -> None:
        """Report an uncaught error about CUDA as a refusal of the dry run.

        The CPU build of torch rejects some uses, such as `.to(0)`, in C++ that cannot be patched.
        """
        stock_hook(kind, error, trace)
        places = [(frame, line) for frame, line in walk_tb(trace) if _is_programs(frame)]
        if places and re.search("(?i)cuda|accelerator", str(error)) and message not in str(error):
            frame, line = places[-1]
            for listener in errors.listeners:
                listener(DryRunError(f"{frame.f_code.co_filename}:{line}: {cause}", reason.fix))

    stock_hook = sys.excepthook
    patch(sys, excepthook=explain)
    for module in (torch.cuda, torch.accelerator):
        _answer(module, "is_available", True, False)
        _answer(module, "device_count", gpus, 0)
    _answer(torch.accelerator, "current_accelerator", torch.device("cuda"), None)
    _answer(torch.backends.cuda, "is_built", True, torch.backends.cuda.is_built())
    patch(torch.cuda, _lazy_init=start_cuda)
    # On the CPU build, these would fail with messages of their own before they start CUDA.
    patch(torch.cuda, set_device=refuse)
    patch(torch.serialization, _validate_device=refuse)
    patch(torch.Tensor, pin_memory=refuse)
    for kind in (torch.cuda.Stream, torch.cuda.Event, torch.cuda.CUDAGraph):
        patch(kind, __new__=refuse)
    if torch.distributed.is_available():
        stock_init = torch.distributed.init_process_group
        patch(torch.distributed, init_process_group=init_process_group)


def _answer(module: Any, name: str, to_program: object, to_machinery: object) -> None:
    @wraps(getattr(module, name))
    def answer(*args: Any, **kwargs: Any) -> object:
        return to_program if _program_asks() else to_machinery

    patch(module, **{name: answer})


def _program_asks() -> bool:
    frames = (frame for frame, _ in walk_stack(sys._getframe()) if not _is_intermediary(frame))
    return all(map(_is_programs, islice(frames, 1)))


def _is_intermediary(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_INTERMEDIARIES)


def _is_programs(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _MACHINERY


def _stop(cause: str, fix: str) -> NoReturn:
    """Report the error and end the process, which might catch it and go on without the GPU."""
    try:
        errors.fail(cause, fix)
    finally:
        # A pool would wait for ever for a worker that had exited, so a worker raises instead.
        if not multiprocessing.parent_process():
            print("kbundle stopped the program.", file=sys.stderr, flush=True)
            os._exit(1)
