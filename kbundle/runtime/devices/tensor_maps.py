"""What a tensor map describes. A device encodes it into the 128 bytes that a kernel takes."""

from collections.abc import Sequence
from dataclasses import dataclass

SIZE = 128


@dataclass(frozen=True)
class TensorMap:
    """In the driver's terms: its numbers for types and modes, and the fastest dimension first."""

    address: int
    data_type: int
    itemsize: int
    shape: Sequence[int]
    byte_strides: Sequence[int]
    """Of every dimension but the first."""
    box: Sequence[int]
    steps: Sequence[int]
    swizzle: int
    fills_with_nan: bool
    corners: tuple[Sequence[int], Sequence[int]] | None = None
    """Those of the pixel box, for a map in im2col mode."""

    @property
    def span(self) -> int:
        """Bytes from the first element to the last."""
        strides = [self.itemsize, *self.byte_strides]
        return sum((n - 1) * stride for n, stride in zip(self.shape, strides, strict=True))
