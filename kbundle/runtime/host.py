"""Device bytes as NumPy arrays. Imported only by those who read results back."""

from typing import Any

import numpy
from numpy.typing import NDArray

from kbundle.runtime.arrays import Array


def gather(array: Array, data: Any) -> NDArray[Any]:
    """The elements of `array`, from a copy of the bytes in its extent.

    bfloat16 and the 8-bit floats are ml_dtypes' types where that is installed. Without it,
    bfloat16 widens exactly to float32 and the 8-bit floats come as their bits.
    """
    dtype = _numpy_dtype(array.dtype or f"V{array.itemsize}")
    stored = numpy.dtype(f"u{array.itemsize}") if dtype is None else dtype
    view = numpy.ndarray(
        array.shape,
        stored,
        buffer=data,
        offset=array.address - array.extent()[0],
        strides=[stride * array.itemsize for stride in array.strides] if array.size else None,
    )
    if dtype is None and array.dtype == "bfloat16":
        return numpy.asarray(view.astype(numpy.uint32) << 16).view(numpy.float32)
    return view if array.contiguous else view.copy()


def _numpy_dtype(name: str) -> numpy.dtype[Any] | None:
    if not name.startswith(("bfloat", "float8")):
        return numpy.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        return None
    dtype: numpy.dtype[Any] = numpy.dtype(getattr(ml_dtypes, name))
    return dtype
