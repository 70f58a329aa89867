"""The one module that calls the CUDA driver. Importing it imports the bindings and no more.

Everything runs in the devices' primary contexts, which PyTorch, CuPy and JAX use too.
"""

import ctypes
import math
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any

from cuda.bindings import driver as cu

from kbundle.model.code import Function, Module
from kbundle.model.devices import Profile
from kbundle.model.errors import ArgumentError, DriverError, DriverTooOldError, NoDriverError
from kbundle.runtime.devices.descriptors import (
    attributes_of,
    encoding_of,
    grid_setter,
    node_id,
    node_params,
    shaped,
)
from kbundle.runtime.devices.device import Binding, Node, Objection, Probe, Submit
from kbundle.runtime.devices.geometry import DEFAULT_SHARED, PORTABLE_CLUSTER, Geometry
from kbundle.runtime.devices.streams import streams_in_use
from kbundle.runtime.devices.tensor_maps import SIZE, TensorMap

_DRIVER_RELEASE = {12: 525, 13: 580}
_WITHOUT_GPU = "To go without one, use `kbundle replay` or `with kbundle.dry_run(DEVICE):`."
_WRONG_CONTEXT = (cu.CUresult.CUDA_ERROR_INVALID_CONTEXT,)
_initialised_in: list[int] = []
_known: list[tuple["Gpu", ...]] = []


def _call(function: Any, *args: Any, doing: object = None) -> Any:
    status, *results = function(*args)
    if status:
        raise _failure(status, doing or function.__name__)
    return results[0] if len(results) == 1 else results


def _failure(status: Any, doing: object) -> DriverError:
    # cuInit itself says NOT_INITIALIZED where it was another library that the parent had used.
    refused = doing == "cuInit" and status == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED
    if refused or (_initialised_in and _initialised_in[0] != os.getpid()):
        return DriverError(
            f"{doing} failed with {status.name}, as happens in a process forked after its parent "
            "had used CUDA. Fork before the first launch or allocation, or use `spawn`."
        )
    _, text = cu.cuGetErrorString(status)
    return DriverError(f"{doing} failed with {status.name}: {(text or b'?').decode()}.")


def version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    try:
        number = _call(cu.cuDriverGetVersion)
    except (RuntimeError, OSError):
        number = _version_without_bindings()
    return number // 1000, number % 1000 // 10


def _version_without_bindings() -> int:
    """The bindings fail alike with no driver and with one from before CUDA 12."""
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number := ctypes.c_int()))
    except (OSError, AttributeError):
        raise NoDriverError(
            "There is no NVIDIA driver here: libcuda.so.1 cannot be loaded. Install the driver, "
            f"or give the container a GPU. {_WITHOUT_GPU}"
        ) from None
    return number.value


def require(cuda: int, what: str) -> None:
    major, minor = version()
    if major < cuda:
        release = f" ({_DRIVER_RELEASE[cuda]} or later)" if cuda in _DRIVER_RELEASE else ""
        rebuild = " or build the bundle with the cu12 extra" if major == 12 else ""
        raise DriverTooOldError(
            f"{what} needs a driver for CUDA {cuda}{release}, and this one supports CUDA "
            f"{major}.{minor}. Upgrade the driver{rebuild}."
        )


def _discover() -> tuple["Gpu", ...]:
    require(12, "kbundle")
    (status,) = cu.cuInit(0)
    if status == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        raise _failure(status, "cuInit")
    if status:
        raise NoDriverError(
            f"The NVIDIA driver offers no GPU: {_failure(status, 'cuInit')} Check `nvidia-smi` "
            f"and CUDA_VISIBLE_DEVICES. {_WITHOUT_GPU}"
        )
    _initialised_in.append(os.getpid())
    count = _call(cu.cuDeviceGetCount)
    return tuple(Gpu(ordinal, alone=count == 1) for ordinal in range(count))


def gpus() -> tuple["Gpu", ...]:
    # Racing threads may each make a set. All of them then use the one that arrived first.
    if not _known:
        _known.append(_discover())
    return _known[0]


def forget() -> None:
    """Start over, for when the driver itself has. Earlier resources are not released."""
    _known.clear()
    _initialised_in.clear()


def gpu(ordinal: int | None = None) -> "Gpu":
    """A GPU by number. The default is the one current on this thread, or else the first."""
    devices = gpus()
    if ordinal is None:
        status, current = cu.cuCtxGetDevice() if len(devices) > 1 else (True, 0)
        ordinal = 0 if status else int(current)
    if ordinal not in range(len(devices)):
        raise ArgumentError(f"There is no GPU {ordinal}: the driver offers {len(devices)}.")
    return devices[ordinal]


class Gpu:
    """The `Device` that is real."""

    def __init__(self, ordinal: int, *, alone: bool) -> None:
        self.ordinal = ordinal
        self._alone = alone
        self._device = _call(cu.cuDeviceGet, ordinal)
        self._context: Any = None
        self._this_thread = threading.local()
        major, minor = (self.attribute(f"COMPUTE_CAPABILITY_{n}") for n in ("MAJOR", "MINOR"))
        self.profile = Profile(
            name=_call(cu.cuDeviceGetName, 256, self._device).partition(b"\0")[0].decode(),
            sm=major * 10 + minor,
            sm_count=self.attribute("MULTIPROCESSOR_COUNT"),
            max_shared=self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )
        self.l2_size = self.attribute("L2_CACHE_SIZE")

    def objection(self, home: int | None, *, launching: bool) -> Objection | None:
        if home is None and launching:
            return Objection(
                "is a placeholder, which only `warm`, `resolve` and a dry run can take. "
                "Pass device memory"
            )
        if home in (None, self.ordinal):
            return None
        return Objection(
            f"is on GPU {home}, but the launch is on GPU {self.ordinal}. Move it there"
        )

    def locate(self, address: int) -> int:
        if address and not self._alone:
            attribute = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
            status, ordinal = cu.cuPointerGetAttribute(attribute, address)
            if not status:
                return int(ordinal)
        return self.ordinal

    def allocate(self, size: int) -> tuple[int, object]:
        spare = getattr(self._this_thread, "spare", None)
        if spare is not None and spare[size]:
            address, owner = spare[size].pop()
        else:
            with self._current(), _beside_captures():
                doing = f"Allocating {size:,} bytes on {self.profile.name}"
                address = int(_call(cu.cuMemAlloc, max(size, 1), doing=doing))
            owner = self._owner(cu.cuMemFree, address)
        if spare is None:
            return address, owner
        loan = _Owner()
        weakref.finalize(loan, spare[size].append, (address, owner))
        return address, loan

    @contextmanager
    def recycling(self) -> Iterator[dict[int, list[tuple[int, object]]]]:
        """Reuse what this thread frees, since allocating and freeing would swamp a timing.

        Yields the addresses and owners that wait to be reused, by size.
        """
        self._this_thread.spare = defaultdict(list)
        try:
            yield self._this_thread.spare
        finally:
            del self._this_thread.spare

    def allocation_end(self, address: int) -> int:
        base, size = self._do(cu.cuMemGetAddressRange, address)
        return int(base) + int(size)

    def read(self, address: int, size: int) -> bytearray:
        self.synchronize()
        data = bytearray(size)
        if size:
            self._do(cu.cuMemcpyDtoH, data, address, size)
        return data

    def write(self, address: int, data: Any) -> None:
        if not (size := memoryview(data).nbytes):
            return
        with self._current(), _beside_captures(), ExitStack() as cleanup:
            stream = 0
            # Any use of the legacy stream would spoil the capture of a blocking stream.
            if self.capturing(0):
                stream = _call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
                cleanup.callback(cu.cuStreamDestroy, stream)
            _call(cu.cuMemcpyHtoDAsync, address, data, size, stream)
            _call(cu.cuStreamSynchronize, stream)

    def copy(self, destination: int, source: int, size: int, stream: int) -> None:
        self._do(cu.cuMemcpyDtoDAsync, destination, source, size, stream)

    def clear(self, address: int, size: int, stream: int) -> None:
        self._do(cu.cuMemsetD8Async, address, 0, size, stream)

    def synchronize(self) -> None:
        self._do(cu.cuCtxSynchronize)

    def capturing(self, stream: int) -> bool:
        with self._current():
            status, state = cu.cuStreamIsCapturing(stream)
        return bool(status == cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT or state)

    def wait(self, stream: int, producer: int) -> None:
        # A graph cannot wait for work outside itself, and asking it to would spoil the capture.
        if (
            stream > 1
            and self.capturing(stream)
            and not (producer > 1 and self.capturing(producer))
        ):
            return
        event = Event(self, timed=False)
        event.record(producer)
        self._do(cu.cuStreamWaitEvent, stream, event.handle, 0)

    def load(self, module: Module) -> Any:
        require(module.cuda, "This bundle's code")
        with _beside_captures():
            return self._do(cu.cuLibraryLoadData, module.image, None, None, 0, None, None, 0)

    def unload(self, modules: Sequence[Any]) -> bool:
        if any(map(self.capturing, streams_in_use(self.ordinal))):
            return False
        with self._current():
            (status,) = cu.cuCtxSynchronize()
            if status == cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED:
                return False
            if status:
                raise _failure(status, "Waiting for work in flight")
            for module in modules:
                _call(cu.cuLibraryUnload, module)
        return True

    def variable(self, module: Any, symbol: str) -> int:
        with _beside_captures():
            return int(self._do(cu.cuLibraryGetGlobal, module, symbol.encode())[0])

    def function(self, module: Any, function: Function) -> Any:
        with self._current(), _beside_captures():
            kernel = _call(cu.cuLibraryGetKernel, module, function.symbol.encode())
            handle = _call(cu.cuKernelGetFunction, kernel)
            if version() >= (12, 4):
                _call(cu.cuFuncLoad, handle)
        return handle

    def permit(self, handle: Any, function: Function, geometry: Geometry) -> None:
        # Always the most there is, so that threads with different needs cannot undo each other.
        attributes = cu.CUfunction_attribute
        if geometry.shared + function.static_shared > DEFAULT_SHARED:
            attribute = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            most = self.profile.max_shared - function.static_shared
            self._do(cu.cuFuncSetAttribute, handle, attribute, most)
        if geometry.cluster and math.prod(geometry.cluster) > PORTABLE_CLUSTER:
            attribute = attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            self._do(cu.cuFuncSetAttribute, handle, attribute, 1)

    def encode(self, described: TensorMap) -> bytes:
        encoded = self._do(*encoding_of(described))
        data = bytearray(ctypes.string_at(encoded.getPtr(), SIZE))
        if described.span + 1 < 128 << 10 and version() <= (13, 1):
            data[10] &= ~0x20  # These drivers set a bit that is wrong for small tensors.
        return bytes(data)

    def make_current(self) -> None:
        with self._current():
            pass
        _call(cu.cuCtxSetCurrent, self._context)

    def bind(self, node: Node, stream: int) -> Binding:
        config = shaped(cu.CUlaunchConfig(), node.geometry)
        config.hStream = cu.CUstream(stream)
        # Before capability 9.0 there is no dependent launch, and plain ordering is just as right.
        if attributes := attributes_of(node.geometry, dependent=self.profile.sm >= 90):
            config.attrs, config.numAttrs = attributes, len(attributes)
        submit: Submit = partial(cu.cuLaunchKernelEx, config, node.function, node.parameters, 0)
        if not self._alone:
            submit = _in_context_only(submit, int(self._context))
        return Binding(submit, grid_setter(config), partial(shaped, config))

    def capture_probe(self, stream: int) -> Probe | None:
        if stream <= 1:
            return None
        # Through the bindings, which make an enum of each result, asking costs as much as a launch.
        ask, state = ctypes.CFUNCTYPE(None)(self._is_capturing), ctypes.c_int()
        return Probe(partial(ask, ctypes.c_void_p.from_param(stream), ctypes.byref(state)), state)

    @cached_property
    def _is_capturing(self) -> int:
        return int(_call(cu.cuGetProcAddress, b"cuStreamIsCapturing", 10000, 0)[0])

    def recover(self, submit: Submit, what: object) -> None:
        with self._current():
            _call(submit, doing=f"Launching {what} on {self.profile.name}")

    def graph(self, nodes: Sequence[Node]) -> "_GpuGraph":
        return _GpuGraph(self, nodes)

    def attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call(cu.cuDeviceGetAttribute, attribute, self._device))

    def _do(self, function: Any, *args: Any) -> Any:
        with self._current():
            return _call(function, *args)

    @contextmanager
    def _current(self) -> Iterator[None]:
        if self._context is None:
            self._context = _call(cu.cuDevicePrimaryCtxRetain, self._device)
        current = int(_call(cu.cuCtxGetCurrent))
        if current == int(self._context):
            yield
        elif not current and self.ordinal == 0:
            # Such a thread already counts as being on the first GPU, so binding changes nothing.
            _call(cu.cuCtxSetCurrent, self._context)
            yield
        else:
            _call(cu.cuCtxPushCurrent, self._context)
            try:
                yield
            finally:
                cu.cuCtxPopCurrent()

    def _owner(self, release: Any, handle: Any) -> object:
        def finalize() -> None:
            if _known and self in _known[0]:
                with suppress(DriverError), self._current(), _beside_captures():
                    release(handle)

        owner = _Owner()
        weakref.finalize(owner, finalize).atexit = False
        return owner


class _Owner:
    """Stands for a driver resource, which is released when this is collected."""


class Event:
    def __init__(self, device: Gpu, *, timed: bool = True) -> None:
        self._device = device
        flags = 0 if timed else cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self.handle = device._do(cu.cuEventCreate, flags)
        self._owner = device._owner(cu.cuEventDestroy, self.handle)

    def record(self, stream: int) -> None:
        self._device._do(cu.cuEventRecord, self.handle, stream)

    def microseconds_since(self, start: "Event") -> float:
        self._device._do(cu.cuEventSynchronize, self.handle)
        return 1000 * float(self._device._do(cu.cuEventElapsedTime, start.handle, self.handle))


class _GpuGraph:
    """A chain of kernel nodes, instantiated."""

    def __init__(self, device: Gpu, nodes: Sequence[Node]) -> None:
        self._device, self._nodes = device, nodes
        graph = device._do(cu.cuGraphCreate, 0)
        self._owners = [device._owner(cu.cuGraphDestroy, graph)]
        self._handles: list[Any] = []
        for node in nodes:
            after = self._handles[-1:]
            handle = device._do(
                cu.cuGraphAddKernelNode, graph, after, len(after), node_params(node)
            )
            for attribute in attributes_of(node.geometry, dependent=False):
                value = cu.CUkernelNodeAttrValue(attribute.value.getPtr())
                device._do(cu.cuGraphKernelNodeSetAttribute, handle, node_id(attribute), value)
            self._handles.append(handle)
        self._executable = device._do(cu.cuGraphInstantiate, graph, 0)
        self._owners.append(device._owner(cu.cuGraphExecDestroy, self._executable))

    def update(self, index: int) -> None:
        handle, params = self._handles[index], node_params(self._nodes[index])
        self._device._do(cu.cuGraphExecKernelNodeSetParams, self._executable, handle, params)

    def launch(self, stream: int) -> None:
        self._device._do(cu.cuGraphLaunch, self._executable, stream)


@contextmanager
def _beside_captures() -> Iterator[None]:
    """Allow this thread calls that would otherwise break another library's stream capture."""
    relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = _call(cu.cuThreadExchangeStreamCaptureMode, relaxed)
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(previous)


def _in_context_only(submit: Submit, context: int) -> Submit:
    get_current = cu.cuCtxGetCurrent

    def checking() -> tuple[int]:
        return submit() if int(get_current()[1] or 0) == context else _WRONG_CONTEXT

    return checking
