"""Gives the driver its callbacks. All are libc functions, which need no GIL and outlive Python."""

import ctypes

from cuda.bindings import driver as cu

from kbundle.runtime.devices.driver.api import call, call_raw

_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p
_SEMAPHORE_SIZE = 128
"""Bytes that are enough for a `sem_t` in both glibc and musl."""


def pause(stream: int, microseconds: int) -> None:
    """Queue a pause of at least this length on `stream`, which delays the work after it."""
    call_raw(
        "cuLaunchHostFunc", ctypes.c_void_p(stream), _libc.usleep, ctypes.c_size_t(microseconds)
    )


class GraphWatch:
    """Tells when a graph, its copies and its executables are all destroyed and their work done."""

    def __init__(self, graph: int) -> None:
        # This comes from malloc and not from Python, since the graph may outlive the interpreter.
        self._gone = ctypes.c_void_p(_libc.malloc(_SEMAPHORE_SIZE))
        _libc.sem_init(self._gone, 0, 0)
        made = ctypes.c_void_p()
        no_sync = int(cu.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
        call_raw("cuUserObjectCreate", ctypes.byref(made), self._gone, _libc.sem_post, 1, no_sync)
        move = int(cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
        call(cu.cuGraphRetainUserObject, graph, made.value, 1, move)

    def gone(self) -> bool:
        if self._gone and _libc.sem_trywait(self._gone) == 0:
            _libc.free(self._gone)
            self._gone.value = None
        return not self._gone
