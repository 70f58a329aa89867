"""Describes a tensor map, which a device encodes into the 128 bytes that a kernel takes."""

from collections.abc import Sequence
from dataclasses import dataclass

SIZE = 128


@dataclass(frozen=True)
class TensorMap:
    """A tensor map's fields, with the driver's enum values and the fastest dimension first."""

    address: int
    data_type: int
    itemsize: int
    shape: Sequence[int]
    byte_strides: Sequence[int]
    """The stride of every dimension but the first."""
    box: Sequence[int]
    steps: Sequence[int]
    swizzle: int
    fills_with_nan: bool
    corners: tuple[Sequence[int], Sequence[int]] | None = None
    """The lower and upper corners of the pixel box, for a map in im2col mode."""

    @property
    def span(self) -> int:
        """The distance in bytes from the first element to the last."""
        strides = [self.itemsize, *self.byte_strides]
        return sum((n - 1) * stride for n, stride in zip(self.shape, strides, strict=True))
