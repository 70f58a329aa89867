"""Python's side of `c/dry.h`. Import this only once the stand-ins are loaded."""

import atexit
import ctypes
import traceback
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from kbundle.dryrun.libraries.assembly import CORE
from kbundle.model.errors import Error


class Kernel(Structure):
    _fields_ = (
        ("image", c_void_p),
        ("size", c_size_t),
        ("name", c_char_p),
        ("origin", c_void_p),
        ("is_logged", ctypes.c_bool),
    )


class Resources(Structure):
    _fields_ = tuple((n, c_int) for n in ("registers", "static_shared", "local", "max_threads"))


class Communicator(Structure):
    _fields_ = (("key", c_uint64), ("size", c_int), ("rank", c_int))


class Transfer(Structure):
    _fields_ = (
        ("kind", c_char_p),
        ("communicator", POINTER(Communicator)),
        ("source", c_void_p),
        ("target", c_void_p),
        ("count", c_size_t),
        ("type", c_int),
        ("reduction", c_int),
        ("peer", c_int),
    )


_PARAMETERS: dict[str, tuple[Any, ...]] = {
    "refuse": (c_char_p,),
    "write": (c_void_p,),
    "upload": (c_void_p, c_size_t),
    "read": (c_void_p, c_size_t),
    "launch": (POINTER(Kernel), POINTER(c_void_p)),
    "describe": (POINTER(Kernel), POINTER(Resources)),
    "list": (POINTER(Kernel), POINTER(c_void_p), POINTER(ctypes.c_uint)),
    "replay": (c_uint64,),
    "post": (POINTER(Transfer),),
    "complete": (),
    "split": (POINTER(Communicator), c_int, c_int),
    "share": (c_void_p, c_size_t),
}
"""The parameter types of each hook, in the order of the C struct `Hooks`."""

_library = ctypes.PyDLL(CORE)
_hooks = (c_void_p * len(_PARAMETERS)).in_dll(_library, "dry_hooks")
_kept: list[object] = []

capture = c_uint64.in_dll(_library, "dry_capture")
lowest, highest = (c_uint64.in_dll(_library, f"dry_{end}") for end in ("lowest", "highest"))
pinned_from = ctypes.PYFUNCTYPE(c_size_t, c_uint64)(("dry_pinned_from", _library))
is_allocated = ctypes.PYFUNCTYPE(ctypes.c_bool, c_uint64)(("dry_is_allocated", _library))
is_shared = ctypes.PYFUNCTYPE(ctypes.c_bool, c_uint64)(("dry_is_shared", _library))
enter_operator, leave_operator = _library.dry_enter_operator, _library.dry_leave_operator
refused = ctypes.PYFUNCTYPE(c_char_p)(("dry_refused", _library))
zero = CFUNCTYPE(None, c_void_p, c_size_t)(("dry_zero", _library))


def set_hooks(**functions: Callable[..., object]) -> None:
    """Register Python functions as the hooks that the C libraries call.

    An exception cannot pass through C, so a hook's exception becomes a failed status and the
    library's error string.
    """
    for name, function in functions.items():
        _kept.append(callback := CFUNCTYPE(c_int, *_PARAMETERS[name])(_as_status(function)))
        _hooks[list(_PARAMETERS).index(name)] = ctypes.cast(callback, c_void_p)


def _as_status(function: Callable[..., object]) -> Callable[..., int]:
    def hook(*args: Any) -> int:
        try:
            function(*args)
        except BaseException as error:
            text = f"{type(error).__name__}: {error}"
            message = text if isinstance(error, Error) else traceback.format_exc()
            _library.dry_set_message(message.encode(errors="replace"))
            return 1
        return 0

    return hook


# Clear the hooks at exit, because libraries still call CUDA after the interpreter has shut down.
atexit.register(ctypes.memset, _hooks, 0, ctypes.sizeof(_hooks))
