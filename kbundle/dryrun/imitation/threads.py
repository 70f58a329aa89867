"""Keeps the dry run in force on every thread, since torch's modes belong to one."""

import ctypes
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from kbundle.hooks.patching import patch

_modes: dict[str, Any] = {}
_thread = threading.local()


def install(call_mode: Any, operator_mode: Any) -> None:
    _modes.update(call=call_mode, operator=operator_mode)
    thread: Any = threading.Thread
    run, delete = thread._bootstrap_inner, thread._delete

    def enter_and_run(self: threading.Thread) -> None:
        _enter()
        run(self)

    def leave_and_delete(self: threading.Thread) -> None:
        _leave()
        delete(self)

    patch(thread, _bootstrap_inner=enter_and_run, _delete=leave_and_delete)
    _enter()
    if len(sys._current_frames()) > 1:
        _enter_running_threads()


@contextmanager
def seeing_calls() -> Iterator[None]:
    """torch lifts a mode while it runs. This puts it back, for code of the program's own."""
    torch._C._push_on_torch_function_stack(_modes["call"])
    try:
        yield
    finally:
        torch._C._pop_torch_function_stack()


@contextmanager
def seeing_operators() -> Iterator[None]:
    torch._C._push_on_torch_dispatch_stack(_modes["operator"])
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def is_ours(mode: Any) -> bool:
    return any(mode is own for own in _modes.values())


def _enter() -> None:
    if getattr(_thread, "entered", False):
        return
    _thread.entered = True
    torch._C._push_on_torch_function_stack(_modes["call"])
    torch._C._push_on_torch_dispatch_stack(_modes["operator"])
    # Host tensors lack this key. torch still excludes it wherever autocast is off.
    torch._C._dispatch_tls_set_dispatch_key_included(torch._C.DispatchKey.AutocastCUDA, True)


def _leave() -> None:
    """Left to itself, torch frees a thread's modes late enough to abort an exiting interpreter."""
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    while torch._C._len_torch_dispatch_stack():
        torch._C._pop_torch_dispatch_stack(None)


def _enter_once(*event: Any) -> int:
    sys.setprofile(None)
    _enter()
    return 0


_c_enter_once = ctypes.PYFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)(_enter_once)


def _enter_running_threads() -> None:
    """A profile function is the one way to run code on another thread, before it does more."""
    own = sys.getprofile()
    if sys.version_info >= (3, 12):
        for_new_threads = threading.getprofile()
        threading.setprofile_all_threads(_enter_once)
        threading.setprofile(for_new_threads)
    else:
        _profile_all_threads()
    sys.setprofile(own)


def _profile_all_threads() -> None:
    """Python 3.11 has this in its C interface only."""

    def call(name: str, *args: Any) -> Any:
        pointers = [ctypes.c_void_p] * (1 + len(args))
        return ctypes.PYFUNCTYPE(*pointers)((name, ctypes.pythonapi))(*args)

    interval = sys.getswitchinterval()
    # No thread may end while its state is in hand, so none is given a turn.
    sys.setswitchinterval(60)
    try:
        state = call("PyInterpreterState_ThreadHead", call("PyInterpreterState_Get"))
        while state:
            call("_PyEval_SetProfile", state, _c_enter_once, None)
            state = call("PyThreadState_Next", state)
    finally:
        sys.setswitchinterval(interval)
