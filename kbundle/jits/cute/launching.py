"""Counts CuTe's launches, and drops them in a dry run or while a config is only being loaded.

CuTe's host code has its own CUDA runtime, which no stand-in can replace, so a dry run never calls
that code.
"""

import ctypes
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from kbundle.hooks.patching import patch
from kbundle.jits.traced import Pending, probing
from kbundle.model.specializations import Specialization
from kbundle.model.targets import Target
from kbundle.providers.captured.answers import Code
from kbundle.runtime.devices.current import current_device, is_dry_run, substitutes
from kbundle.runtime.devices.dry import DryDevice
from kbundle.runtime.launch.uses import note_use

_ADDRESSES = range(1 << 32, 1 << 63)

loading_only = ContextVar("loading_only", default=False)
"""Whether kernels are only to be compiled or loaded, and not launched."""


class Reached(BaseException):
    """Ends a probe at its first launch. It is no `Exception`, so that libraries do not catch it."""

    def __init__(self, wanted: Specialization | None) -> None:
        self.wanted = wanted


class Launch(NamedTuple):
    """What a compiled function launches. Both fields are None for a kernel left to CuTe."""

    wanted: Specialization | None
    code: Code | None

    def should_launch(self, addresses: Callable[[Any], Iterable[int]], arguments: object) -> bool:
        if probing.get():
            raise Reached(self.wanted)
        if loading_only.get():
            return False
        if self.code and self.code.choice:
            note_use(self.code.choice, 1)
        if not substitutes:
            return True
        # Nothing says which addresses the kernel only reads, so all count as written.
        if isinstance(device := current_device(), DryDevice) and device.on_pointer:
            for address in addresses(arguments):
                if address in _ADDRESSES:
                    device.on_pointer(address, False)
        return False


class PendingFunction(Pending):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if probing.get():
            raise Reached(self.kbundle_wanted)
        return self._finish()(*args, **kwargs)


def watched(function: Any, wanted: Specialization | None, code: Code | None) -> Any:
    """Mark a compiled function so that its launches are counted or dropped, and return it.

    The mark goes on `execution_args`, which a function shares with each of its executors.
    """
    function.execution_args.kbundle_launch = Launch(wanted, code)
    return function


def _gate_executors() -> None:
    from cutlass.base_dsl.jit_executor import JitExecutor

    stock_run = JitExecutor.run_compiled_program

    def run_compiled_program(self: Any, exe_args: list[Any]) -> Any:
        launch = getattr(self.jit_module.execution_args, "kbundle_launch", None)
        should_launch = not launch or launch.should_launch(_in_slots, exe_args)
        return stock_run(self, exe_args) if should_launch else 0

    patch(JitExecutor, run_compiled_program=run_compiled_program)


def _keep_from_the_driver() -> None:
    from cutlass.base_dsl import env_manager
    from cutlass.cutlass_dsl.cuda_jit_executor import CudaDialectJitCompiledFunction as Function

    stock_load = Function._load_cuda_library

    def load(self: Any) -> Any:
        return [] if is_dry_run() else stock_load(self)

    def detect_gpu_arch(prefix: str) -> str:
        return str(Target.native(current_device().profile.sm))

    patch(Function, _load_cuda_library=load)
    if is_dry_run():
        patch(env_manager, detect_gpu_arch=detect_gpu_arch)


def _gate_loaded_objects() -> None:
    from cutlass.base_dsl.export.external_binary_module import ExternalBinaryModule

    stock_open, stock_exported = ExternalBinaryModule.__init__, ExternalBinaryModule.__getattr__

    def opened(self: Any, file_path: str, *args: Any, **kwargs: Any) -> None:
        stock_open(self, file_path, *args, **kwargs)
        if is_dry_run():
            from kbundle.dryrun.origins import log_launches  # Production never needs this.

            # Read now, since the file may be gone by its first launch.
            path = Path(file_path).resolve()
            self.kbundle_log = cache(partial(log_launches, str(path), path.read_bytes()))

    def exported(self: Any, name: str) -> Any:
        if not is_dry_run():
            return stock_exported(self, name)
        return partial(_dropped, vars(self).get("kbundle_log"))

    patch(ExternalBinaryModule, __init__=opened, __getattr__=exported)


HOOKS = _gate_executors, _keep_from_the_driver, _gate_loaded_objects
"""Each hook makes its own imports, so a release that breaks one hook still gets the others."""


def install_ffi() -> None:
    from cutlass.cutlass_dsl import tvm_ffi_provider as ffi

    def gated(stock: Callable[..., Any]) -> Callable[..., Any]:
        def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
            launch = getattr(self.execution_args, "kbundle_launch", None)
            should_launch = not launch or launch.should_launch(in_objects, (args, kwargs))
            return stock(self, *args, **kwargs) if should_launch else None

        return __call__

    for kind in (ffi.TVMFFIJitCompiledFunction, ffi.TVMFFIJitCompiledFunctionWithKwargs):
        patch(kind, __call__=gated(kind.__call__))


def in_objects(value: Any) -> Iterator[int]:
    """Yield every value that may be an address, among the arguments of a call through TVM FFI."""
    if isinstance(value, int):
        yield value
    elif isinstance(value, ctypes.c_void_p):
        yield value.value or 0
    elif (address := getattr(value, "data_ptr", getattr(value, "_pointer", None))) is not None:
        yield int(address() if callable(address) else address)
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from in_objects(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from in_objects([getattr(value, field.name) for field in dataclasses.fields(value)])


def _dropped(log: Callable[[], None] | None, /, *args: Any, **kwargs: Any) -> None:
    """Drop the launch of a function that the program loaded from a file, such as its own cache."""
    if log:
        log()
    Launch(None, None).should_launch(in_objects, (args, kwargs))


def _in_slots(slots: list[Any]) -> Iterator[int]:
    """Yield the first word of the argument in each slot. For a tensor, that is its address."""
    places = (slot.value if isinstance(slot, ctypes.c_void_p) else slot for slot in slots)
    return (ctypes.c_uint64.from_address(place).value for place in places if place)
