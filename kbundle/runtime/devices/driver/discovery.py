"""The process's GPUs, found on first use."""

from cuda.bindings import driver as cu

from kbundle.model.errors import ArgumentError
from kbundle.runtime.devices.driver.api import call, initialise, initialised_in
from kbundle.runtime.devices.driver.real import Gpu

_known: list[tuple[Gpu, ...]] = []


def gpus() -> tuple[Gpu, ...]:
    # Threads that race here may each append a tuple. All of them then use the first.
    if not _known:
        initialise()
        count = call(cu.cuDeviceGetCount)
        _known.append(tuple(Gpu(ordinal, alone=count == 1) for ordinal in range(count)))
    return _known[0]


def forget() -> None:
    """Forget the GPUs after the driver has been reset. Their resources are not released."""
    for devices in _known:
        for device in devices:
            device.context.forgotten = True
    _known.clear()
    initialised_in.clear()


def gpu(ordinal: int | None = None) -> Gpu:
    """Return a GPU by its number. The default is this thread's current GPU, or else the first."""
    devices = gpus()
    if ordinal is None:
        status, current = cu.cuCtxGetDevice() if len(devices) > 1 else (True, 0)
        ordinal = 0 if status else int(current)
    if ordinal not in range(len(devices)):
        raise ArgumentError(
            f"There is no GPU {ordinal}: the driver offers {len(devices)}.",
            "GPUs are numbered from 0. Use one of those, or add this one to CUDA_VISIBLE_DEVICES.",
        )
    return devices[ordinal]
