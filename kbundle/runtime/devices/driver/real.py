"""Implements `Device` for a real GPU."""

import ctypes
import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from cuda.bindings import driver as cu

from kbundle.model.code import Function, Module
from kbundle.model.devices import Profile
from kbundle.runtime.devices.device import ArgumentProblem, Binding, Device, Node, Probe, Submit
from kbundle.runtime.devices.driver import callbacks
from kbundle.runtime.devices.driver.api import (
    call,
    failure,
    raw,
    relaxed_capture_mode,
    require,
    version,
)
from kbundle.runtime.devices.driver.context import Context
from kbundle.runtime.devices.driver.descriptors import (
    attributes_of,
    encoding_of,
    grid_setter,
    set_geometry,
)
from kbundle.runtime.devices.driver.events import Event
from kbundle.runtime.devices.driver.graphs import Chain
from kbundle.runtime.devices.driver.memory import GpuMemory
from kbundle.runtime.devices.geometry import DEFAULT_SHARED, PORTABLE_CLUSTER, Geometry
from kbundle.runtime.devices.streams import streams_in_use
from kbundle.runtime.devices.tensor_maps import SIZE, TensorMap

_WRONG_CONTEXT = (cu.CUresult.CUDA_ERROR_INVALID_CONTEXT,)


class Gpu(Device):
    memory: GpuMemory
    ordinal: int

    def __init__(self, ordinal: int, *, alone: bool) -> None:
        self.ordinal = ordinal
        self.is_alone = alone
        self._device = call(cu.cuDeviceGet, ordinal)
        self.context = Context(self._device)
        major, minor = (self.attribute(f"COMPUTE_CAPABILITY_{n}") for n in ("MAJOR", "MINOR"))
        self.profile = Profile(
            name=call(cu.cuDeviceGetName, 256, self._device).partition(b"\0")[0].decode(),
            sm=major * 10 + minor,
            sm_count=self.attribute("MULTIPROCESSOR_COUNT"),
            max_shared=self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )
        self.l2_size = self.attribute("L2_CACHE_SIZE")
        self.memory = GpuMemory(self.context, self.profile.name)

    def array_problem(self, home: int | None, *, launching: bool) -> ArgumentProblem | None:
        if home is None and launching:
            return ArgumentProblem(
                "is a placeholder, which only `warm`, `resolve` and a dry run can take",
                "Pass device memory.",
            )
        if home in (None, self.ordinal):
            return None
        return ArgumentProblem(
            f"is on GPU {home}, but the launch is on GPU {self.ordinal}", "Move it there."
        )

    def locate(self, address: int) -> int:
        if address and not self.is_alone:
            attribute = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
            status, ordinal = cu.cuPointerGetAttribute(attribute, address)
            if not status:
                return int(ordinal)
        return self.ordinal

    def reach(self, address: int) -> int | None:
        attribute = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_POINTER
        with self.context.current():
            status, found = cu.cuPointerGetAttribute(attribute, address)
        if status and status != cu.CUresult.CUDA_ERROR_INVALID_VALUE:
            raise failure(status, "Asking where a pointer leads")
        return None if status else int(found)

    def read(self, address: int, size: int) -> bytearray:
        self.synchronize()
        data = bytearray(size)
        if size:
            self.context.do(cu.cuMemcpyDtoH, data, address, size)
        return data

    def write(self, address: int, data: Any) -> None:
        if not (size := memoryview(data).nbytes):
            return
        with self.context.current(), relaxed_capture_mode(), ExitStack() as cleanup:
            stream = 0
            # Any use of the legacy stream would spoil the capture of a blocking stream.
            if self.in_stream_capture(0):
                stream = call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
                cleanup.callback(cu.cuStreamDestroy, stream)
            call(cu.cuMemcpyHtoDAsync, address, data, size, stream)
            call(cu.cuStreamSynchronize, stream)

    def copy(self, destination: int, source: int, size: int, stream: int) -> None:
        self.context.do(cu.cuMemcpyDtoDAsync, destination, source, size, stream)

    def clear(self, address: int, size: int, stream: int) -> None:
        self.context.do(cu.cuMemsetD8Async, address, 0, size, stream)

    def pause(self, stream: int, microseconds: int) -> None:
        with self.context.current():
            callbacks.pause(stream, microseconds)

    def synchronize(self) -> None:
        self.context.do(cu.cuCtxSynchronize)

    def in_stream_capture(self, stream: int) -> bool:
        return self.context.in_stream_capture(stream)

    def wait(self, stream: int, producer: int) -> None:
        # A graph cannot wait for work outside itself, and asking it to would spoil the capture.
        if (
            stream > 1
            and self.in_stream_capture(stream)
            and not (producer > 1 and self.in_stream_capture(producer))
        ):
            return
        event = Event(self.context, timed=False)
        event.record(producer)
        event.make_stream_wait(stream)

    def load(self, module: Module) -> Any:
        require(module.cuda, "This bundle's code")
        with relaxed_capture_mode():
            image = bytes(module.image)
            return self.context.do(cu.cuLibraryLoadData, image, None, None, 0, None, None, 0)

    def unload(self, modules: Sequence[Any]) -> bool:
        if any(map(self.in_stream_capture, streams_in_use(self.ordinal))):
            return False
        with self.context.current():
            (status,) = cu.cuCtxSynchronize()
            if status == cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED:
                return False
            if status:
                raise failure(status, "Waiting for work in flight")
            for module in modules:
                call(cu.cuLibraryUnload, module)
        return True

    def module_handle(self, module: Any) -> int:
        with relaxed_capture_mode():
            return int(self.context.do(cu.cuLibraryGetModule, module))

    def variable(self, module: Any, symbol: str) -> int:
        with self.context.current(), relaxed_capture_mode():
            status, address, _ = cu.cuLibraryGetGlobal(module, symbol.encode())
            if status == cu.CUresult.CUDA_ERROR_NOT_FOUND:
                status, address, _ = cu.cuLibraryGetManaged(module, symbol.encode())
        if status:
            raise failure(status, f"Finding the variable {symbol}")
        return int(address)

    def function(self, module: Any, function: Function) -> Any:
        with self.context.current(), relaxed_capture_mode():
            kernel = call(cu.cuLibraryGetKernel, module, function.symbol.encode())
            handle = call(cu.cuKernelGetFunction, kernel)
            if version() >= (12, 4):
                call(cu.cuFuncLoad, handle)
        return handle

    def permit(self, handle: Any, function: Function, geometry: Geometry) -> None:
        # Always ask for the maximum, so that threads with different needs cannot undo each other's
        # setting.
        attributes = cu.CUfunction_attribute
        if geometry.shared + function.static_shared > DEFAULT_SHARED:
            attribute = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            most = self.profile.max_shared - function.static_shared
            self.context.do(cu.cuFuncSetAttribute, handle, attribute, most)
        if geometry.cluster and math.prod(geometry.cluster) > PORTABLE_CLUSTER:
            attribute = attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            self.context.do(cu.cuFuncSetAttribute, handle, attribute, 1)

    def prefer_shared(self, handle: Any) -> None:
        self.context.do(
            cu.cuFuncSetCacheConfig, handle, cu.CUfunc_cache.CU_FUNC_CACHE_PREFER_SHARED
        )

    def set_printf_buffer(self, size: int) -> None:
        # Once a kernel has printed, the driver refuses to set this limit, even to its current
        # value.
        if self.context.do(cu.cuCtxGetLimit, limit := cu.CUlimit.CU_LIMIT_PRINTF_FIFO_SIZE) != size:
            self.context.do(cu.cuCtxSetLimit, limit, size)

    def encode(self, described: TensorMap) -> bytes:
        encoded = self.context.do(*encoding_of(described))
        data = bytearray(ctypes.string_at(encoded.getPtr(), SIZE))
        if described.span + 1 < 128 << 10 and version() <= (13, 1):
            data[10] &= ~0x20  # These drivers set a bit that is wrong for small tensors.
        return bytes(data)

    def make_current(self) -> None:
        call(cu.cuCtxSetCurrent, self.context.handle)

    def bind(self, node: Node, stream: int) -> Binding:
        config = set_geometry(cu.CUlaunchConfig(), node.geometry)
        config.hStream = cu.CUstream(stream)
        # Before capability 9.0 there is no dependent launch, and plain ordering is just as right.
        if attributes := attributes_of(node.geometry, dependent=self.profile.sm >= 90):
            config.attrs, config.numAttrs = attributes, len(attributes)
        submit: Submit = partial(cu.cuLaunchKernelEx, config, node.function, node.parameters, 0)
        if not self.is_alone:
            submit = _in_context_only(submit, self.context.handle)
        return Binding(submit, grid_setter(config), partial(set_geometry, config))

    def stream_capture_probe(self, stream: int) -> Probe | None:
        if stream <= 1:
            return None
        # The bindings make an enum of each result, so asking through them would cost as much as a
        # launch.
        ask, state = raw("cuStreamIsCapturing", None), ctypes.c_int()
        return Probe(partial(ask, ctypes.c_void_p.from_param(stream), ctypes.byref(state)), state)

    def recover(self, submit: Submit, what: object) -> None:
        with self.context.current():
            call(submit, doing=f"Launching {what} on {self.profile.name}")

    def graph(self, nodes: Sequence[Node]) -> Chain:
        return Chain(self.context, nodes)

    def attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(cu.cuDeviceGetAttribute, attribute, self._device))


def _in_context_only(submit: Submit, context: int) -> Submit:
    """Wrap `submit` so that it fails, and launches nothing, when another context is current."""
    get_current = cu.cuCtxGetCurrent

    def checking() -> tuple[int]:
        return submit() if int(get_current()[1] or 0) == context else _WRONG_CONTEXT

    return checking
