"""Gives a stand-in to a program that opens a copy of NVIDIA's library through ctypes.

A soname already leads to the stand-in. A path does not, and neither does a copy that a wheel has
bundled under a name with a hash in it, which programs find in /proc/self/maps.
"""

import ctypes
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from kbundle.hooks.patching import patch

_COPY = re.compile(r"(lib\w+)(?:[.-][0-9a-f]{8,})*(\.so\.\d+)[.\d]*")
"""Matches the file name of a copy of a library. The two groups form the original's soname."""
_RTLD_DI_LINKMAP = 2


class _LinkMap(ctypes.Structure):
    _fields_ = (("base", ctypes.c_void_p), ("path", ctypes.c_char_p))


def redirect_to(stand_ins: Iterable[Path]) -> None:
    by_soname = {path.name: str(path) for path in stand_ins}
    stock: Callable[..., int] = vars(ctypes)["_dlopen"]
    dlinfo = ctypes.CDLL("libdl.so.2").dlinfo

    def _dlopen(name: Any, *mode: int) -> int:
        # The copy is loaded all the same, since an extension may be linked with it.
        handle, loaded = stock(name, *mode), ctypes.POINTER(_LinkMap)()
        dlinfo(ctypes.c_void_p(handle), _RTLD_DI_LINKMAP, ctypes.byref(loaded))
        file = os.path.basename(os.path.realpath(os.fsdecode(loaded.contents.path)))
        stand_in = (copy := _COPY.fullmatch(file)) and by_soname.get(copy[1] + copy[2])
        return stock(stand_in, *mode) if stand_in else handle

    patch(ctypes, _dlopen=_dlopen)
