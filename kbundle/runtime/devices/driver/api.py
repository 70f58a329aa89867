"""Calls the driver, checks its version, and turns its failures into errors."""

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
_KERNEL_FAULTS = (
    "ASSERT",
    "HARDWARE_STACK_ERROR",
    "ILLEGAL_ADDRESS",
    "ILLEGAL_INSTRUCTION",
    "INVALID_ADDRESS_SPACE",
    "INVALID_PC",
    "LAUNCH_FAILED",
    "MISALIGNED_ADDRESS",
)
RAW_ENTRY_POINTS = {
    "cuLaunchHostFunc": 10000,
    "cuStreamGetCaptureInfo": 11030,
    "cuStreamIsCapturing": 10000,
    "cuUserObjectCreate": 11030,
}
"""The functions called through ctypes, each with the CUDA version of the signature used."""
initialised_in: list[int] = []
"""The id of the process that called cuInit. Any other id means a fork since then."""


def call(function: Any, *args: Any, doing: object = None) -> Any:
    """Call a function of the bindings and return its results. `doing` names it in an error."""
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
    # After a fork, cuInit itself returns NOT_INITIALIZED if the parent used CUDA through another
    # library.
    refused = doing == "cuInit" and status == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED
    if refused or (initialised_in and initialised_in[0] != os.getpid()):
        return DriverError(
            f"{doing} failed with {status.name}, as happens in a process forked after its parent "
            "had used CUDA.",
            "Fork before the first launch or allocation, or use `spawn`.",
        )
    _, text = cu.cuGetErrorString(status)
    cause = f"{doing} failed with {status.name}: {(text or b'?').decode()}."
    return DriverError(cause, _fix_for(status.name.removeprefix("CUDA_ERROR_")))


def _fix_for(status: str) -> str:
    if status == "OUT_OF_MEMORY":
        return "Free some of the GPU's memory, or ask for less. `nvidia-smi` shows what holds it."
    if status in _KERNEL_FAULTS:
        return "Run the program under `compute-sanitizer` to find the kernel that faulted."
    if status.startswith("STREAM_CAPTURE_"):
        return "During a stream capture, launch only on the captured stream, and wait for nothing."
    return "Run `kbundle doctor` to check the driver, and look up this CUresult in CUDA's manual."


def version() -> tuple[int, int]:
    """Return the newest CUDA release that the driver supports, as (major, minor)."""
    try:
        status, number = cu.cuDriverGetVersion()
    except (RuntimeError, OSError):
        status, number = _version_without_bindings()
    if status == cu.CUresult.CUDA_ERROR_STUB_LIBRARY:
        raise NoDriverError(
            "The libcuda.so.1 that was loaded is the CUDA toolkit's stub, which is only for "
            "linking.",
            "Take the `stubs` folder off LD_LIBRARY_PATH, so that the NVIDIA driver is found. "
            + _WITHOUT_GPU,
        )
    if status:
        raise NoDriverError(
            f"The libcuda.so.1 that was loaded does not work: cuDriverGetVersion returned "
            f"{int(status)}.",
            f"Check LD_LIBRARY_PATH, or reinstall the NVIDIA driver. {_WITHOUT_GPU}",
        )
    return number // 1000, number % 1000 // 10


def _version_without_bindings() -> tuple[int, int]:
    """Ask libcuda directly for its version, and return the status and the number.

    The bindings raise the same error for no driver, a stub, and a driver from before CUDA 12.
    """
    number = ctypes.c_int()
    try:
        status = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    except (OSError, AttributeError):
        raise NoDriverError(
            "There is no NVIDIA driver here: libcuda.so.1 cannot be loaded.",
            f"Install the driver, or give the container a GPU. {_WITHOUT_GPU}",
        ) from None
    return status, number.value


def require(cuda: int, what: str) -> None:
    """Raise unless the driver supports major release `cuda`. `what` says who needs it."""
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
            f"The NVIDIA driver offers no GPU: {failure(status, 'cuInit').cause}",
            f"Check `nvidia-smi` and CUDA_VISIBLE_DEVICES. {_WITHOUT_GPU}",
        )
    initialised_in.append(os.getpid())


@contextmanager
def relaxed_capture_mode() -> Iterator[None]:
    """Let this thread make calls that would otherwise break another library's stream capture."""
    relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = call(cu.cuThreadExchangeStreamCaptureMode, relaxed)
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(previous)
