"""What the driver calls back. Only functions of libc: they need no GIL, and outlive Python."""

import ctypes

from cuda.bindings import driver as cu

from kbundle.runtime.devices.driver.api import call, call_raw

_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p
_SEMAPHORE_SIZE = 128
"""At least that of `sem_t` in glibc and musl."""


def pause(stream: int, microseconds: int) -> None:
    """Hold later work on `stream` back, for at least this long from when it gets here."""
    call_raw(
        "cuLaunchHostFunc", ctypes.c_void_p(stream), _libc.usleep, ctypes.c_size_t(microseconds)
    )


class GraphWatch:
    """Tells when a graph has gone, with its copies and executables and all their work."""

    def __init__(self, graph: int) -> None:
        # Not Python's memory, since the graph may outlive the interpreter.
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
