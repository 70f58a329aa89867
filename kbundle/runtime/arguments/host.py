"""Views bytes from a device as NumPy arrays. It is imported only when results are read back."""

from typing import Any

import numpy
from numpy.typing import NDArray


def elements(
    data: Any,
    dtype: str | None,
    itemsize: int,
    shape: tuple[int, ...],
    byte_strides: tuple[int, ...] | None = None,
    offset: int = 0,
) -> NDArray[Any]:
    """Return a NumPy view of `data`.

    bfloat16 and the 8-bit floats use the types of ml_dtypes if that is installed. Without it,
    bfloat16 is widened exactly to float32, and the 8-bit floats are returned as their bits.
    """
    known = _numpy_dtype(dtype or f"V{itemsize}")
    stored = numpy.dtype(f"u{itemsize}") if known is None else known
    view = numpy.ndarray(shape, stored, buffer=data, offset=offset, strides=byte_strides)
    if known is None and dtype == "bfloat16":
        return numpy.asarray(view.astype(numpy.uint32) << 16).view(numpy.float32)
    return view


def _numpy_dtype(name: str) -> numpy.dtype[Any] | None:
    if not name.startswith(("bfloat", "float8")):
        return numpy.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        return None
    dtype: numpy.dtype[Any] = numpy.dtype(getattr(ml_dtypes, name))
    return dtype
