"""Redirects `cuda.bindings.runtime` to the stand-in for libcudart.

That package has NVIDIA's own runtime linked into it, which needs a real driver. Its Python
functions call the C functions that `cuda.bindings.cyruntime` publishes for Cython modules, under
the names and signatures of cuda_runtime_api.h. So the stand-in's functions are published in their
place, and the package still converts every argument itself.
"""

import ctypes
import sys
from pathlib import Path

from kbundle.hooks.patching import patch
from kbundle.hooks.watching import after_import

_PUBLISHER = "cuda.bindings.cyruntime"
_RENAMED_IN_CUDA_12 = ("cudaGetDeviceProperties", "cudaStreamGetCaptureInfo")
"""The functions to whose names the header of CUDA 12 adds `_v2`."""

_signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def redirect_to(cudart: Path) -> None:
    """Make `cuda.bindings.runtime` call the stand-in at `cudart`.

    Call this before that module is imported, since it looks its functions up only once.
    """
    after_import(_PUBLISHER, lambda: _publish(cudart))


def _publish(cudart: Path) -> None:
    major = cudart.suffix[1:]
    # Another major release has other structures, so it keeps NVIDIA's runtime and is refused.
    if sys.modules["cuda.bindings"].__version__.partition(".")[0] != major:
        return
    library, publisher = ctypes.CDLL(str(cudart)), sys.modules[_PUBLISHER]
    published = dict(publisher.__pyx_capi__)
    for name, original in publisher.__pyx_capi__.items():
        symbol = f"{name}_v2" if major == "12" and name in _RENAMED_IN_CUDA_12 else name
        if function := getattr(library, symbol, None):
            published[name] = _capsule(function, _signature(original), None)
    patch(publisher, __pyx_capi__=published)
