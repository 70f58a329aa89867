"""The double's C structures and control functions, as ctypes sees them."""

import ctypes
import enum
import os
from ctypes import POINTER, Structure, c_bool, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

from tests.double.library import SONAME, build


class Log(enum.IntEnum):
    LAUNCHES = 0
    WAITS = 1
    VIOLATIONS = 2
    CUBINS = 3
    VARIABLES = 4


Dim = c_uint * 3


class Parameter(Structure):
    _fields_ = (("offset", c_uint), ("size", c_uint))


class KernelInfo(Structure):
    """The leading fields only."""

    _fields_ = (
        ("symbol", c_char_p),
        ("registers", c_uint),
        ("static_shared", c_uint),
        ("frame", c_uint),
        ("max_block", Dim),
        ("required_block", Dim),
        ("cluster", Dim),
        ("parameter_count", c_uint),
        ("parameters", POINTER(Parameter)),
    )


class Cubin(Structure):
    """The leading fields only."""

    _fields_ = (("bytes", c_void_p), ("size", c_size_t))


class Launch(Structure):
    _fields_ = (
        ("cubin", POINTER(Cubin)),
        ("info", POINTER(KernelInfo)),
        ("library", c_uint64),
        ("arguments", c_void_p),
        ("stream", c_uint64),
        ("grid", Dim),
        ("block", Dim),
        ("cluster", Dim),
        ("shared", c_uint),
        ("device", c_int),
        ("cooperative", c_bool),
        ("dependent", c_bool),
        ("from_graph", c_bool),
    )


class Variable(Structure):
    _fields_ = (
        ("symbol", c_char_p),
        ("library", c_uint64),
        ("address", c_uint64),
        ("size", c_size_t),
        ("device", c_int),
    )


class Wait(Structure):
    _fields_ = (("waiting", c_uint64), ("recorded", c_uint64))


Player = ctypes.CFUNCTYPE(ctypes.c_double, c_void_p)

SIGNATURES = {
    "double_reset": (None, c_char_p, c_int),
    "double_set_quiet": (None, c_bool),
    "double_set_player": (None, Player),
    "double_set_timing": (None, *[ctypes.c_double] * 3),
    "double_violate": (None, c_char_p),
    "double_fail_next": (c_bool, c_char_p, c_int),
    "double_holds": (c_bool, c_uint64, c_size_t),
    "double_allocated": (c_size_t,),
    "double_item": (c_void_p, c_int, c_size_t),
    "double_calls": (c_char_p, c_size_t, POINTER(c_size_t)),
}


def load() -> ctypes.CDLL:
    """Makes the double this process's libcuda.so.1, unless it is that already."""
    try:
        library = ctypes.CDLL(SONAME, os.RTLD_GLOBAL | os.RTLD_NOLOAD)
    except OSError:
        library = ctypes.CDLL(str(build() / SONAME), os.RTLD_GLOBAL)
    if not hasattr(library, "double_reset"):
        raise RuntimeError(
            "this process has already loaded the real CUDA driver: attach the double before "
            "anything uses CUDA or NVRTC, and run tests that need a GPU in another process"
        )
    for name, (result, *arguments) in SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library
