"""Calls into the driver, its version, and the errors that say what is wrong with it."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from cuda.bindings import driver as cu

from kbundle.model.errors import DriverError, DriverTooOldError, NoDriverError

_DRIVER_RELEASE = {12: 525, 13: 580}
_WITHOUT_GPU = "To go without one, use `kbundle replay` or `with kbundle.dry_run(DEVICE):`."
RAW_ENTRY_POINTS = {
    "cuLaunchHostFunc": 10000,
    "cuStreamGetCaptureInfo": 11030,
    "cuStreamIsCapturing": 10000,
    "cuUserObjectCreate": 11030,
}
"""What is called without the bindings, each with the CUDA version whose signature is meant."""
initialised_in: list[int] = []
"""The process that called cuInit."""


def call(function: Any, *args: Any, doing: object = None) -> Any:
    status, *results = function(*args)
    if status:
        raise failure(status, doing or function.__name__)
    return results[0] if len(results) == 1 else results


def call_raw(name: str, *args: Any) -> None:
    """Call one of `RAW_ENTRY_POINTS` with ctypes arguments."""
    if status := raw(name, ctypes.c_int)(*args):
        raise failure(cu.CUresult(status), name)


@cache
def raw(name: str, result: Any) -> Callable[..., Any]:
    address, _ = call(cu.cuGetProcAddress, name.encode(), RAW_ENTRY_POINTS[name], 0)
    return ctypes.CFUNCTYPE(result)(int(address))


def failure(status: Any, doing: object) -> DriverError:
    # cuInit itself says NOT_INITIALIZED where it was another library that the parent had used.
    refused = doing == "cuInit" and status == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED
    if refused or (initialised_in and initialised_in[0] != os.getpid()):
        return DriverError(
            f"{doing} failed with {status.name}, as happens in a process forked after its parent "
            "had used CUDA. Fork before the first launch or allocation, or use `spawn`."
        )
    _, text = cu.cuGetErrorString(status)
    return DriverError(f"{doing} failed with {status.name}: {(text or b'?').decode()}.")


def version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    try:
        status, number = cu.cuDriverGetVersion()
    except (RuntimeError, OSError):
        status, number = _version_without_bindings()
    if status == cu.CUresult.CUDA_ERROR_STUB_LIBRARY:
        raise NoDriverError(
            "The libcuda.so.1 that was loaded is the CUDA toolkit's stub, which is only for "
            "linking. Take the `stubs` folder off LD_LIBRARY_PATH, so that the NVIDIA driver is "
            "found.",
            _WITHOUT_GPU,
        )
    if status:
        raise NoDriverError(
            f"The libcuda.so.1 that was loaded does not work: cuDriverGetVersion returned "
            f"{int(status)}. Check LD_LIBRARY_PATH, or reinstall the NVIDIA driver.",
            _WITHOUT_GPU,
        )
    return number // 1000, number % 1000 // 10


def _version_without_bindings() -> tuple[int, int]:
    """The bindings fail alike with no driver, with a stub, and with one from before CUDA 12."""
    number = ctypes.c_int()
    try:
        status = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    except (OSError, AttributeError):
        raise NoDriverError(
            "There is no NVIDIA driver here: libcuda.so.1 cannot be loaded. Install the driver, "
            "or give the container a GPU.",
            _WITHOUT_GPU,
        ) from None
    return status, number.value


def require(cuda: int, what: str) -> None:
    major, minor = version()
    if major < cuda:
        release = f" ({_DRIVER_RELEASE[cuda]} or later)" if cuda in _DRIVER_RELEASE else ""
        rebuild = " or build the bundle with the cu12 extra" if major == 12 else ""
        raise DriverTooOldError(
            f"{what} needs a driver for CUDA {cuda}{release}, and this one supports CUDA "
            f"{major}.{minor}.",
            f"Upgrade the driver{rebuild}.",
        )


def initialise() -> None:
    require(12, "kbundle")
    (status,) = cu.cuInit(0)
    if status == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        raise failure(status, "cuInit")
    if status:
        raise NoDriverError(
            f"The NVIDIA driver offers no GPU: {failure(status, 'cuInit')} Check `nvidia-smi` "
            "and CUDA_VISIBLE_DEVICES.",
            _WITHOUT_GPU,
        )
    initialised_in.append(os.getpid())


@contextmanager
def beside_stream_captures() -> Iterator[None]:
    """Allow this thread calls that would otherwise break another library's stream capture."""
    relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = call(cu.cuThreadExchangeStreamCaptureMode, relaxed)
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(previous)
