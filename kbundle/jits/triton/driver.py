"""A driver for Triton that needs no C compiler, and that also works with the dry device.

Triton's own driver builds an extension module when it is created. This driver does so only if
Triton is left to launch a kernel itself. It starts CUDA no sooner than Triton's own would, since a
program may still fork, or choose its GPUs.
"""

import importlib
import sys
import threading
from functools import cached_property
from typing import Any

import triton
from triton.backends.driver import GPUDriver
from triton.backends.nvidia.driver import CudaDriver, CudaLauncher, CudaUtils

from kbundle.compiler.triton.device import triton_properties
from kbundle.hooks.patching import patch
from kbundle.model.errors import DriverError, DryRunError
from kbundle.runtime.devices.current import current_device, is_dry_run
from kbundle.runtime.devices.device import Device
from kbundle.system.frames import calling_line

capture_disabled = threading.Event()
"""Set in a process whose kernels are all left to Triton, and that must not start CUDA."""


class Utils:
    def get_device_properties(self, ordinal: int) -> dict[str, int]:
        return triton_properties(current_device(ordinal).attribute)

    def get_device_capability(self, ordinal: int | None = None) -> tuple[int, int]:
        return divmod(current_device(ordinal).profile.sm, 10)

    def get_current_device(self) -> int:
        return current_device().ordinal or 0

    def set_current_device(self, ordinal: int) -> None:
        current_device(ordinal).make_current()

    def get_default_stream(self, ordinal: int) -> int:
        return 0

    def set_printf_fifo_size(self, size: int) -> None:
        if size < 0:
            raise ValueError("fifo size must be non-negative")
        active_device().set_printf_buffer(size)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._stock, name)

    @cached_property
    def _stock(self) -> Any:
        if is_dry_run():
            file, line = calling_line()
            raise DryRunError(
                f"{file}:{line}: this asks Triton's driver for something that needs a GPU.",
                "Run `kbundle replay --on-device`.",
            )
        return CudaUtils()


class Driver(CudaDriver):  # type: ignore[misc]
    """Follows torch's current device and stream, from whenever the program imports torch."""

    def __init__(self) -> None:
        self.utils, self._launcher = Utils(), CudaLauncher
        self.get_device_capability = self.utils.get_device_capability
        self.set_current_device = self.utils.set_current_device
        self.get_current_stream = self.utils.get_default_stream
        self.get_current_device = self._until_torch
        self._follow_torch()

    @property
    def launcher_cls(self) -> Any:
        """Triton's launcher class.

        This loads Triton's extension module first, since a launcher of Triton 3.6 looks for a type
        that the module defines.
        """
        _ = is_dry_run() or self.utils._stock
        return self._launcher

    @launcher_cls.setter
    def launcher_cls(self, launcher: Any) -> None:
        self._launcher = launcher

    def _until_torch(self) -> int:
        return (
            self.get_current_device() if self._follow_torch() else self.utils.get_current_device()
        )

    def _follow_torch(self) -> bool:
        """Adopt torch's device functions without calling any. Returns False before its import."""
        if not (torch := sys.modules.get("torch")):
            return False
        self.get_current_device = self.utils.get_current_device
        if torch.cuda.is_available() and torch.version.hip is None:
            GPUDriver.__init__(self)
            self.get_current_device = self._start_torch
        return True

    def _start_torch(self) -> int:
        """Start CUDA in torch and return the current device. Later calls skip torch's check."""
        torch = sys.modules["torch"]
        torch.cuda.init()
        self.get_current_device = torch._C._cuda_getDevice
        return int(self.get_current_device())


def install() -> None:
    module: Any = importlib.import_module("triton.runtime.driver")
    stock_create, stock_is_active = module._create_driver, CudaDriver.is_active

    def create() -> Any:
        return (
            Driver() if CudaDriver.is_active() and not capture_disabled.is_set() else stock_create()
        )

    def is_active() -> bool:
        # Triton 3.6 finds no GPU without torch. With torch, only torch may ask the driver.
        return is_dry_run() or stock_is_active() or (not sys.modules.get("torch") and _has_gpu())

    patch(module, _create_driver=create)
    patch(CudaDriver, is_active=staticmethod(is_active))


def active_device() -> Device:
    """Return the device that Triton would now launch on."""
    return current_device(triton.runtime.driver.active.get_current_device())


def has_started_cuda() -> bool:
    """Whether CUDA has started, so that it is harmless to ask which device is active."""
    if is_dry_run():
        return True
    if torch := sys.modules.get("torch"):
        return bool(torch.cuda.is_initialized())
    from kbundle.runtime.devices.driver.api import initialised_in

    return bool(initialised_in)


def is_active_target(target: Any) -> bool:
    """Whether `target` is the active GPU's. A program may also compile for other machines."""
    return (
        bool(CudaDriver.is_active()) and target == triton.runtime.driver.active.get_current_target()
    )


def _has_gpu() -> bool:
    try:
        return current_device() is not None
    except DriverError:
        return False
