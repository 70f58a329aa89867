"""Defines `Array`, a minimal device array that is enough to write a workload with.

Other libraries' arrays are converted to this type too, before they are checked.
"""

import math
import operator
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kbundle.model.dtypes import DTYPES
from kbundle.model.errors import ArgumentError, DryRunError, suggestion
from kbundle.model.expressions import MAX_ALIGNMENT
from kbundle.runtime.arguments.sizes import amount
from kbundle.runtime.devices import workspaces
from kbundle.runtime.devices.current import current_device, is_dry_run
from kbundle.runtime.devices.dry import PLACEHOLDER_BASE

if TYPE_CHECKING:
    from numpy.typing import NDArray

Shape = int | Sequence[int]


class Array:
    """A view of device memory, or a placeholder that has a shape and a dtype but no memory.

    Make one with `empty`, `to_device` or `meta`. Integers, slices, `.T` and `.reshape` give views,
    and the memory is freed with its last view. An array has no arithmetic: copy it to the host with
    `to_numpy`, or pass it to a library that reads `__cuda_array_interface__`.
    """

    __slots__ = (
        "__weakref__",
        "_kind",
        "_owner",
        "address",
        "contiguous",
        "device",
        "dtype",
        "itemsize",
        "shape",
        "strides",
    )

    def __init__(
        self,
        address: int,
        dtype: str | None,
        itemsize: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None,
        device: int | None,
        owner: object,
    ) -> None:
        self.address = address
        self.dtype = dtype
        self.itemsize = itemsize
        self.shape = shape
        self.strides = _row_major(shape) if strides is None else strides
        """The step along each axis, in elements."""
        self.device = device
        """The GPU's number, or None for a placeholder."""
        self._owner = owner
        self.contiguous = strides is None or _is_row_major(shape, strides)
        # All that a call's type checks read. It is a string because a string caches its hash, and a
        # tuple does not.
        self._kind = sys.intern(f"{dtype} {device} {self.contiguous}")

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def T(self) -> "Array":
        """A view with the axes in reverse order."""
        return self._view(0, self.shape[::-1], self.strides[::-1])

    def reshape(self, *shape: Any) -> "Array":
        """Return a view of a contiguous array with another shape. One extent may be -1."""
        extents = list(shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape)
        if extents.count(-1) == 1 and (rest := -math.prod(extents)):
            extents[extents.index(-1)] = self.size // rest
        if math.prod(_shape(extents)) != self.size or not self.contiguous:
            raise ArgumentError(
                f"{self!r} cannot be viewed as {tuple(extents)}: "
                "reshape needs a contiguous array and the same number of elements.",
                f"Give a shape of {self.size} elements."
                if self.contiguous
                else "Reshape the array before you slice or transpose it.",
            )
        return self._view(0, _shape(extents), None)

    def __getitem__(self, key: Any) -> "Array":
        """Return a view, selected by integers, slices and `...`."""
        indices = list(key) if isinstance(key, tuple) else [key]
        gap = next((i for i, index in enumerate(indices) if index is ...), len(indices))
        given = indices[:gap], indices[gap + 1 :]
        if (spare := len(self.shape) - sum(map(len, given))) < 0:
            raise IndexError(f"too many indices for {self!r}")
        offset, shape, strides = 0, [], []
        padded = [*given[0], *[slice(None)] * spare, *given[1]]
        for index, extent, stride in zip(padded, self.shape, self.strides, strict=True):
            if not isinstance(index, slice) and not hasattr(index, "__index__"):
                raise ArgumentError(
                    f"{self!r} takes integers and slices, not {index!r:.60}.",
                    "For other kinds of indexing, index the copy that `to_numpy()` returns.",
                )
            if isinstance(picked := range(extent)[index], range):
                offset += picked.start * stride if picked else 0
                shape.append(len(picked))
                strides.append(picked.step * stride)
            else:
                offset += picked * stride
        return self._view(offset, tuple(shape), tuple(strides))

    def extent(self) -> tuple[int, int]:
        """Return the lowest address in the view, and the number of bytes that the view spans."""
        if not self.size:
            return self.address, 0
        reaches = [(n - 1) * s for n, s in zip(self.shape, self.strides, strict=True)]
        below = sum(reach for reach in reaches if reach < 0)
        return self.address + below * self.itemsize, (sum(map(abs, reaches)) + 1) * self.itemsize

    def to_numpy(self) -> "NDArray[Any]":
        """Wait for all work on the device, and return a copy of the array in host memory.

        Without ml_dtypes, bfloat16 comes back as float32. A placeholder has no contents, so reading
        it raises `DryRunError`, unless the workload has `readback = "zeros"`.
        """
        if self.device is None and not is_dry_run():
            raise DryRunError(
                f"{self!r} has no contents.", "Make it outside the dry run to read it."
            )
        start, size = self.extent()
        data = current_device(self.device).read(start, size)
        from kbundle.runtime.arguments.host import elements

        strides = tuple(stride * self.itemsize for stride in self.strides) if self.size else None
        found = elements(data, self.dtype, self.itemsize, self.shape, strides, self.address - start)
        return found if self.contiguous else found.copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> "NDArray[Any]":
        return self.to_numpy() if dtype is None else self.to_numpy().astype(dtype)

    def __bool__(self) -> bool:
        return bool(self.to_numpy())

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.device is None:
            raise DryRunError(
                f"{self!r} has no memory that another library could use.",
                "Skip this step when kbundle.is_dry_run(), or pass an array that is on a GPU.",
            )
        workspaces.note_escape()
        return {
            "version": 3,
            "data": (self.address if self.size else 0, False),
            "shape": self.shape,
            "strides": None if self.contiguous else tuple(s * self.itemsize for s in self.strides),
            "typestr": f"<{_TYPE_CODES.get(self.dtype or '', 'V')}{self.itemsize}",
            "stream": 1,
        }

    def __copy__(self) -> "Array":
        return self._view(0, self.shape, self.strides)

    def __reduce__(self) -> tuple[Any, ...]:
        """Make `pickle` and `deepcopy` copy the contents, since an address would soon dangle."""
        layout = self.dtype, self.itemsize, self.shape, self.strides
        if self.device is None:
            return Array, (self.address, *layout, None, None)
        start, size = self.extent()
        data = current_device(self.device).read(start, size)
        return _restore, (bytes(data), self.address - start, self.device, *layout)

    def __repr__(self) -> str:
        where = "placeholder" if self.device is None else f"GPU {self.device}"
        return f"<kbundle.Array {self.dtype or 'bytes'}{list(self.shape)}, {where}>"

    def _view(self, offset: int, shape: tuple[int, ...], steps: tuple[int, ...] | None) -> "Array":
        address = self.address + offset * self.itemsize
        return Array(address, self.dtype, self.itemsize, shape, steps, self.device, self._owner)


_TYPE_CODES = {name: name[0] for name in DTYPES if name != "bfloat16" and "_" not in name}
DTYPES_BY_CODE = {f"{code}{DTYPES[name].size}": name for name, code in _TYPE_CODES.items()}


def empty(shape: Shape, dtype: Any = "float32", *, device: int | None = None) -> Array:
    """Allocate an uninitialised array on a GPU, by default the current one.

    `dtype` is a name such as "float16", a C++ type's name, or a NumPy or torch dtype. In a dry run,
    the result is a placeholder and takes no memory.
    """
    name = dtype_name(dtype)
    return _allocate(_shape(shape), name, DTYPES[name].size, device, reuse=True)


def to_device(data: Any, *, device: int | None = None) -> Array:
    """Return a contiguous copy of a NumPy array on a GPU, by default the current one.

    `data` may be anything that `numpy.asarray` takes. In a dry run, the result is a placeholder.
    """
    import numpy

    source = numpy.asarray(data)
    if source.dtype.hasobject or source.dtype.kind in "SU":
        raise ArgumentError(
            f"to_device: {source.dtype} is not a type that a kernel can read.",
            "Convert the data to a numeric dtype first.",
        )
    name = source.dtype.name if source.dtype.name in DTYPES else None
    # Pooled memory is not reused here: the copy is not on the operation's stream, so it would not
    # wait for that memory's last user.
    array = _allocate(source.shape, name, source.itemsize, device, reuse=False)
    if array.device is not None:
        native = source.dtype if source.dtype.isnative else source.dtype.newbyteorder("=")
        flat = numpy.ascontiguousarray(source, native).reshape(-1).view(numpy.uint8)
        current_device(array.device).write(array.address, flat)
    return array


def meta(
    shape: Shape,
    dtype: Any = "float32",
    *,
    strides: Sequence[int] | None = None,
    alignment: int = MAX_ALIGNMENT,
) -> Array:
    """Return a placeholder array, which has a shape and a dtype but no memory.

    `Kernel.warm`, `Kernel.resolve` and dry runs accept it in place of a real array. `strides` are
    in elements, and are row-major by default. `alignment` is that of its address, in bytes.
    """
    extents, name = _shape(shape), dtype_name(dtype)
    if strides is not None and len(strides) != len(extents):
        raise ArgumentError(
            f"meta: strides={strides!r:.60} does not match the shape {extents}.",
            f"Give one stride for each of the {len(extents)} dimensions.",
        )
    if amount("alignment", alignment).bit_count() != 1:
        raise ArgumentError(
            f"meta: alignment={alignment} is not a power of two.", "Give one such as 16, in bytes."
        )
    steps = None if strides is None else tuple(map(operator.index, strides))
    address = PLACEHOLDER_BASE + alignment % MAX_ALIGNMENT
    return Array(address, name, DTYPES[name].size, extents, steps, None, None)


def dtype_name(dtype: Any) -> str:
    """Return kbundle's name for a dtype, given its name, its C++ name, or NumPy's or torch's."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.").removesuffix("_")
    name = next((key for key, known in DTYPES.items() if known.ctype == name), name)
    if name not in DTYPES:
        raise ArgumentError(f"unknown dtype {name!r}.", suggestion(name, DTYPES))
    return name


def _allocate(
    shape: tuple[int, ...], dtype: str | None, itemsize: int, on: int | None, *, reuse: bool
) -> Array:
    device = current_device(on)
    address, owner = workspaces.allocate(device, math.prod(shape) * itemsize, reuse=reuse)
    return Array(address, dtype, itemsize, shape, None, device.ordinal, owner)


def _restore(
    data: bytes,
    offset: int,
    ordinal: int,
    dtype: str | None,
    itemsize: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> Array:
    device = current_device(ordinal)
    start, owner = device.memory.allocate(len(data))
    device.write(start, data)
    return Array(start + offset, dtype, itemsize, shape, strides, device.ordinal, owner)


def _shape(shape: Shape) -> tuple[int, ...]:
    return tuple(amount("shape", n) for n in (shape if isinstance(shape, Sequence) else [shape]))


def _row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _is_row_major(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    steps = zip(shape, strides, _row_major(shape), strict=True)
    return 0 in shape or all(extent == 1 or found == wanted for extent, found, wanted in steps)
