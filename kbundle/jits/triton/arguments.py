"""Turns a Triton call's arguments into the very bytes that Triton's own launcher would pass."""

import ctypes
import math
import operator
import struct
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from triton.backends.nvidia import driver as stock
from triton.runtime import _allocation
from triton.runtime.jit import TensorWrapper

from kbundle.model.code import Function, Parameter, Variant
from kbundle.model.rules import Rules
from kbundle.model.specializations import Passed, nested
from kbundle.providers.captured.answers import Code
from kbundle.runtime.arguments.packing import Converter, Field, Packing
from kbundle.runtime.devices.device import Device
from kbundle.runtime.devices.geometry import Geometry
from kbundle.runtime.devices.tensor_maps import TensorMap

Scratch = Callable[[Geometry, int], tuple[object, tuple[int, ...]]]
"""Takes a launch's geometry and stream. Returns its scratch buffers and two addresses to pass."""

_INTEGERS = {1: "b", 2: "h", 4: "i", 8: "q"}
_FLOATS = {"fp16": "e", "bf16": "H", "fp32": "f", "f32": "f", "fp64": "d"}
_TF32 = 11


def flattener(src: Any, code: Code, device: Device) -> Callable[..., tuple[Any, ...]]:
    """Return a function that maps a call's arguments to a value for each parameter of the code.

    The function is generated, since a loop would cost more than the launch. Its source holds only
    the arguments' positions. It accepts a call that omits trailing constants, as libraries do
    because Triton's launcher never counts its arguments.
    """
    # Less specialized code has parameters for integers that Triton turned into the constant 1.
    leaves = made.leaves() if (made := code.variant.specialization) else iter(())
    ones = {path for path, leaf in leaves if isinstance(leaf, Passed) and not leaf.is_one}
    descriptors = iter((code.variant.metadata or {}).get("tensordesc_meta") or ())
    scope: dict[str, Any] = {"address": partial(_address, device), "bfloat16": _bfloat16}
    values, kinds = [], tuple(src.signature.values())
    for path, kind in nested(kinds):
        value = f"a{path[0]}" + "".join(f"[{index}]" for index in path[1:])
        if kind == "constexpr":
            values += ["1"] if path in ones else []
        elif kind.startswith("tensordesc"):
            scope[name := f"expand{len(scope)}"] = partial(_expand, device, next(descriptors, None))
            values.append(f"*{name}({value})")
        elif kind[0] == "*":
            is_here = f"getattr({value}, 'is_cuda', 0)"
            if not device.is_alone:
                is_here += f" and {value}.get_device() == {device.ordinal}"
            values.append(f"{value}.data_ptr() if {is_here} else address({value})")
        else:
            values.append(f"bfloat16({value})" if kind == "bf16" else value)
    needed = max((index + 1 for index, kind in enumerate(kinds) if kind != "constexpr"), default=0)
    names = "".join(f"a{index}, " for index in range(needed))
    exec(f"def flatten({names}*_): return ({''.join(f'{v}, ' for v in values)}0, 0)", scope)
    flatten: Callable[..., tuple[Any, ...]] = scope["flatten"]
    # Name things for Python's error on too few arguments. Triton's launcher would read past them.
    flatten.__qualname__ = code.variant.candidate.kernel
    flatten.__code__ = flatten.__code__.replace(co_varnames=(*[*src.signature][:needed], "*"))
    return flatten


def packing_of(variant: Variant) -> Packing:
    """Return the packing of a variant's parameters.

    A number is packed unchanged unless it does not fit, and is then narrowed as in C.
    """
    parameters = variant.function.parameters
    fields = [Field(n, n, parameter, *_coding(parameter)) for n, parameter in enumerate(parameters)]
    packing = Packing(Rules(variant.candidate.kernel, ()), variant.function, fields)
    packing.converts = False
    return packing


def scratch_allocator(function: Function, metadata: Any, device: Device) -> Scratch | None:
    """Return a function that allocates a launch's scratch memory, or None if it needs none.

    The memory comes from the allocator that the program gave Triton.
    """
    if not (size := function.parameters[-2].scratch):
        return None

    def allocate(geometry: Geometry, stream: int) -> tuple[object, tuple[int, ...]]:
        total = size * math.prod(geometry.grid)
        buffer = _allocation._allocator.get()(total, metadata.global_scratch_align, stream)
        return buffer, (_address(device, buffer), 0)

    return allocate


def _coding(parameter: Parameter) -> tuple[str, Converter | None]:
    if parameter.kind == "tensormap":
        return f"{parameter.size}s", None
    if parameter.kind != "scalar":
        return "Q", None
    if code := _FLOATS.get(parameter.type):
        return code, (lambda value: ctypes.c_float(value).value) if code == "f" else None
    bits, signed = 8 * parameter.size, parameter.type[0] == "i"
    lowest = -(1 << bits - 1) if signed else 0
    code = _INTEGERS[parameter.size]
    return (
        code if signed else code.upper(),
        lambda v: (operator.index(v) - lowest) % (1 << bits) + lowest,
    )


def _address(device: Device, pointer: Any) -> int:
    """Return a pointer argument's device address, and refuse what Triton would refuse.

    A dry run has no driver to ask, so it goes by the tensor's device.
    """
    if pointer is None or isinstance(pointer, int):
        return pointer or 0
    if not hasattr(pointer, "data_ptr"):
        raise TypeError("Pointer argument must be either uint64 or have data_ptr method")
    if not (given := pointer.data_ptr()):
        return 0
    tensor = pointer.base if isinstance(pointer, TensorWrapper) else pointer
    is_on_the_host = not getattr(tensor, "is_cuda", True) and not tensor.is_pinned()
    if (device.ordinal is None and is_on_the_host) or (address := device.reach(given)) is None:
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    return address


def _bfloat16(value: float) -> int:
    """Return a float's bfloat16 bits. This truncates, like Triton. Declared kernels round."""
    return int.from_bytes(struct.pack("<f", ctypes.c_float(value).value)[2:], "little")


def _expand(device: Device, layout: Mapping[str, Any] | None, descriptor: Any) -> list[Any]:
    """Return the kernel parameters for a host tensor descriptor.

    With no `layout` there is no tensor map, and the kernel takes the descriptor's fields.
    """
    extents = [*descriptor.shape, *descriptor.strides]
    nan, rounds = descriptor.padding == "nan", getattr(descriptor, "round_f32_to_tf32", None)
    if layout is None:
        flags = [nan] if rounds is None else [nan, rounds]
        return [_address(device, descriptor.base), *extents, *flags, *extents]
    shape, itemsize = list(descriptor.shape)[::-1], layout["elem_size"]
    if layout["fp4_padded"]:
        shape[0] *= 2
    steps, corners = [1] * len(shape), None
    if layout.get("is_im2col"):
        steps = list(descriptor.element_strides or steps)[::-1]
        corners = descriptor.pixel_box_lower_corner[::-1], descriptor.pixel_box_upper_corner[::-1]
    tensor_map = TensorMap(
        address=descriptor.base.data_ptr(),
        data_type=stock.TMA_DTYPE_DEVICE_TO_HOST[_TF32 if rounds else layout["elem_type"]],
        itemsize=itemsize,
        shape=shape,
        byte_strides=[stride * itemsize for stride in list(descriptor.strides)[-2::-1]],
        box=layout["block_size"][::-1],
        steps=steps,
        swizzle=layout["swizzle"],
        fills_with_nan=nan,
        corners=corners,
    )
    return [device.encode(tensor_map), *extents]
