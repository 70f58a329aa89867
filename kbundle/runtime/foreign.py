"""Other libraries' arrays and streams, in kbundle's terms. No framework is ever imported here."""

import operator
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kbundle.model.errors import ArgumentError, DryRunError
from kbundle.runtime.arrays import DTYPES_BY_CODE, Array
from kbundle.runtime.dlpack import CUDA_DEVICE_TYPES, from_dlpack
from kbundle.runtime.dry import PLACEHOLDER_BASE, is_dry_run


@dataclass(frozen=True)
class Unusable:
    """An array that no kernel can take. The error is raised where its name is known."""

    cause: str
    error: type[ArgumentError | DryRunError] = ArgumentError


HOST_ARRAY = Unusable("is an array in host memory. Copy it to the GPU, as kbundle.to_device does")
REAL_ARRAY = Unusable(
    "is real device memory, which a dry run would leave unwritten. Use kbundle.empty or meta "
    "tensors when kbundle.is_dry_run(), or run `kbundle replay --on-device`",
    DryRunError,
)


@dataclass(frozen=True)
class Adopted:
    args: tuple[Any, ...]
    """With every array as an `Array` or an `Unusable`."""
    stream: int
    producers: set[tuple[int, int]]
    """The GPUs and streams on which arrays may still be being written."""

    def order(self) -> None:
        """Make the launch's stream wait for the arrays."""
        for ordinal, producer in self.producers:
            if producer != (self.stream or 1):
                from kbundle.runtime import driver

                driver.gpu(ordinal).wait(self.stream, producer)


def adopt(args: Sequence[Any], stream: Any) -> Adopted:
    """The default stream is torch's current one, else one that an array names, else the legacy."""
    adopted = list(args)
    producers: dict[tuple[int, int], None] = {}
    exporters = []
    torch = sys.modules.get("torch")
    for index, value in enumerate(args):
        if value is None or isinstance(value, int | float):
            continue
        if isinstance(value, Array):
            adopted[index] = REAL_ARRAY if value.device is not None and is_dry_run() else value
        elif torch and isinstance(value, torch.Tensor):
            adopted[index] = array = _from_torch(value)
            if stream is None and isinstance(array, Array) and array.device is not None:
                stream = torch_stream(array.device)
        elif is_numpy(value):
            continue
        elif (interface := _array_interface(value)) is not None:
            adopted[index] = array = _from_interface(value, interface)
            if isinstance(array, Array) and interface.get("stream"):
                producers[array.device or 0, interface["stream"]] = None
        elif hasattr(value, "__dlpack__"):
            exporters.append(index)
    handle = next((s for _, s in producers), 0) if stream is None else stream_handle(stream)
    for index in exporters:
        adopted[index] = _from_exporter(args[index], handle)
    return Adopted(tuple(adopted), handle, set(producers))


def stream_handle(stream: Any) -> int:
    if type(stream) is int and 0 <= stream < 1 << 64:
        return stream
    if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        return int((protocol() if callable(protocol) else protocol)[1])
    for attribute in ("cuda_stream", "ptr"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if type(stream).__name__ in ("CUstream", "cudaStream_t"):
        return int(stream)
    if hasattr(stream, "__index__") and not isinstance(stream, int):
        return stream_handle(operator.index(stream))
    raise ArgumentError(
        f"stream={stream!r:.80} is not a stream. Pass a torch, CuPy or cuda.core stream, "
        "or a handle."
    )


def torch_stream(ordinal: int) -> int:
    torch = sys.modules["torch"]
    # The public way builds a Stream object, which costs more than the rest of a launch.
    if raw := getattr(torch._C, "_cuda_getCurrentRawStream", None):
        return int(raw(ordinal))
    return int(torch.cuda.current_stream(ordinal).cuda_stream)


def streams_in_use(ordinal: int) -> list[int]:
    """The streams that this thread is known to be working on: the legacy one, and torch's."""
    torch = sys.modules.get("torch")
    return [0, torch_stream(ordinal)] if torch and torch.cuda.is_initialized() else [0]


def is_numpy(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray | numpy.generic)


def _from_torch(tensor: Any) -> Array | Unusable:
    if str(tensor.layout) != "torch.strided":
        return Unusable("is a sparse tensor. Pass its values and indices")
    itemsize, device = tensor.element_size(), None
    if tensor.is_meta or hasattr(tensor, "fake_mode"):
        address = PLACEHOLDER_BASE + tensor.storage_offset() * itemsize
    elif not tensor.is_cuda:
        return Unusable(f"is a tensor on {tensor.device}. Move it to the GPU, or to `meta`")
    elif is_dry_run():
        return REAL_ARRAY
    else:
        address, device = tensor.data_ptr(), tensor.get_device()
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Array(address, dtype, itemsize, tuple(tensor.shape), tensor.stride(), device, tensor)


def _array_interface(value: Any) -> dict[str, Any] | None:
    try:
        interface: dict[str, Any] = value.__cuda_array_interface__
    except (AttributeError, TypeError, RuntimeError):
        # JAX raises for the types that the interface cannot name, and offers them by DLPack.
        return None
    return interface


def _from_interface(value: Any, interface: dict[str, Any]) -> Array | Unusable:
    if is_dry_run():
        return REAL_ARRAY
    from kbundle.runtime import driver

    address, typestr, strides = interface["data"][0], interface["typestr"], interface.get("strides")
    itemsize = int(typestr[2:].partition("[")[0])
    if interface.get("mask") is not None or typestr[0] == ">":
        return Unusable("is masked or big-endian. Pass a plain copy")
    if strides and any(stride % itemsize for stride in strides):
        return Unusable("has strides that are not whole elements. Pass a contiguous copy")
    named = str(getattr(value, "dtype", ""))
    dtype = DTYPES_BY_CODE.get(typestr[1:], named if "float" in named else None)
    steps = tuple(stride // itemsize for stride in strides) if strides else None
    shape = tuple(interface["shape"])
    return Array(address or 0, dtype, itemsize, shape, steps, driver.locate(address), value)


def _from_exporter(value: Any, stream: int) -> Array | Unusable:
    is_buffer = any(
        c.__module__.startswith("cuda.core") and c.__name__ == "Buffer" for c in type(value).__mro__
    )
    if is_buffer:
        if not value.is_device_accessible:
            return HOST_ARRAY
        if is_dry_run():
            return REAL_ARRAY
        from kbundle.runtime import driver

        address = int(value.handle)
        return Array(address, None, 1, (value.size,), None, driver.locate(address), value)
    if value.__dlpack_device__()[0] not in CUDA_DEVICE_TYPES:
        return HOST_ARRAY
    if is_dry_run():
        return REAL_ARRAY
    try:
        return from_dlpack(value, stream)
    except BufferError as error:
        return Unusable(f"cannot be exported by DLPack ({error}). Pass a plain copy")
