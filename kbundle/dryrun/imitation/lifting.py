"""Takes the dry run's modes away while torch compiles, so that it traces what it would on a GPU."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from kbundle.dryrun.imitation import threads

_this_thread = threading.local()


def is_lifted() -> bool:
    return getattr(_this_thread, "lifted", False)


@contextmanager
def lifted() -> Iterator[None]:
    calls = torch.overrides._get_current_function_mode_stack()
    operators = _operator_modes()
    before, _this_thread.lifted = is_lifted(), True
    _set_modes(programs_own(calls), programs_own(operators))
    try:
        yield
    finally:
        _set_modes(calls, operators)
        _this_thread.lifted = before


@contextmanager
def computing() -> Iterator[None]:
    """For the compiler's own work on real tensors, such as folding constants."""
    with lifted(), _disable_current_modes(), threads.seeing_operators(), threads.seeing_calls():
        yield


def programs_own(modes: list[Any]) -> list[Any]:
    return [mode for mode in modes if not threads.is_ours(mode)]


def _operator_modes() -> list[Any]:
    """Not torch's own, which lie below these."""
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    return [mode for mode in modes if not hasattr(mode, "_mode_key")]


def _set_modes(calls: list[Any], operators: list[Any]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for _ in _operator_modes():
        torch._C._pop_torch_dispatch_stack(None)
    for mode in calls:
        torch._C._push_on_torch_function_stack(mode)
    for mode in operators:
        torch._C._push_on_torch_dispatch_stack(mode)
