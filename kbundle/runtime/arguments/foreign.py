"""Converts other libraries' arrays to `Array`, without ever importing a framework."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kbundle.runtime.arguments.arrays import DTYPES_BY_CODE, Array
from kbundle.runtime.arguments.dlpack import CUDA_DEVICE_TYPES, from_dlpack
from kbundle.runtime.devices.current import current_device, substitutes
from kbundle.runtime.devices.device import ArgumentProblem
from kbundle.runtime.devices.dry import PLACEHOLDER_BASE, tensor_addresses
from kbundle.runtime.devices.streams import stream_handle, torch_stream

HOST_ARRAY = ArgumentProblem(
    "is an array in host memory", "Copy it to the GPU, as kbundle.to_device does."
)


@dataclass(frozen=True)
class Adopted:
    """A call's arguments after conversion, with the stream to launch on."""

    args: tuple[Any, ...]
    """Each array has become an `Array`, or an `ArgumentProblem` if it cannot be used."""
    stream: int
    producers: set[tuple[int, int]]
    """Each GPU and stream on which one of the arrays may still be being written."""

    def order(self) -> None:
        """Make the launch's stream wait for the streams that produce the arrays."""
        for ordinal, producer in self.producers:
            if producer != (self.stream or 1):
                current_device(ordinal).wait(self.stream, producer)


def adopt(args: Sequence[Any], stream: Any) -> Adopted:
    """Convert the arrays among `args`, and find the stream to launch on.

    If `stream` is None, that is torch's current stream when an argument is a CUDA tensor, or else a
    stream that an array's interface names, or else the legacy default stream.
    """
    adopted = list(args)
    producers: dict[tuple[int, int], None] = {}
    exporters = []
    torch = sys.modules.get("torch")
    for index, value in enumerate(args):
        if value is None or isinstance(value, int | float | Array):
            continue
        if torch and isinstance(value, torch.Tensor):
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


def is_numpy(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray | numpy.generic)


def _from_torch(tensor: Any) -> Array | ArgumentProblem:
    if str(tensor.layout) != "torch.strided":
        return ArgumentProblem("is a sparse tensor", "Pass its values and indices.")
    itemsize, device = tensor.element_size(), None
    if tensor.is_meta or hasattr(tensor, "fake_mode"):
        address = PLACEHOLDER_BASE + tensor.storage_offset() * itemsize
    elif not tensor.is_cuda and not tensor.ndim:
        return ArgumentProblem(
            f"is a scalar tensor on {tensor.device}",
            "For a number, pass its `.item()`; for a pointer, move it to the GPU.",
        )
    elif not tensor.is_cuda:
        return ArgumentProblem(
            f"is a tensor on {tensor.device}", "Move it to the GPU, or to `meta`."
        )
    else:
        address = tensor.data_ptr()
        # An empty tensor's address is 0, and it has nothing that a dry run would leave unwritten.
        if not substitutes or (address and address not in tensor_addresses[0]):
            device = tensor.get_device()
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Array(address, dtype, itemsize, tuple(tensor.shape), tensor.stride(), device, tensor)


def _array_interface(value: Any) -> dict[str, Any] | None:
    try:
        interface: dict[str, Any] = value.__cuda_array_interface__
    except (AttributeError, TypeError, RuntimeError):
        # JAX raises for the types that the interface cannot name, and offers them by DLPack.
        return None
    return interface


def _from_interface(value: Any, interface: dict[str, Any]) -> Array | ArgumentProblem:
    address, typestr, strides = interface["data"][0], interface["typestr"], interface.get("strides")
    itemsize = int(typestr[2:].partition("[")[0])
    if interface.get("mask") is not None or typestr[0] == ">":
        return ArgumentProblem("is masked or big-endian", "Pass a plain copy.")
    if strides and any(stride % itemsize for stride in strides):
        return ArgumentProblem("has strides that are not whole elements", "Pass a contiguous copy.")
    named = str(getattr(value, "dtype", ""))
    dtype = DTYPES_BY_CODE.get(typestr[1:], named if "float" in named else None)
    steps = tuple(stride // itemsize for stride in strides) if strides else None
    shape = tuple(interface["shape"])
    return Array(
        address or 0, dtype, itemsize, shape, steps, current_device().locate(address), value
    )


def _from_exporter(value: Any, stream: int) -> Array | ArgumentProblem:
    is_buffer = any(
        c.__module__.startswith("cuda.core") and c.__name__ == "Buffer" for c in type(value).__mro__
    )
    if is_buffer:
        if not value.is_device_accessible:
            return HOST_ARRAY
        address = int(value.handle)
        return Array(address, None, 1, (value.size,), None, current_device().locate(address), value)
    if value.__dlpack_device__()[0] not in CUDA_DEVICE_TYPES:
        return HOST_ARRAY
    try:
        return from_dlpack(value, stream)
    except BufferError as error:
        return ArgumentProblem(f"cannot be exported by DLPack ({error})", "Pass a plain copy.")
