"""Compares what a candidate wrote with what the reference wrote."""

from typing import Any

import numpy
from numpy.typing import NDArray

from kbundle.model.recipe import Tolerance

_RELATIVE = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 3e-2}
_RELATIVE |= {"complex128": 1e-9, "complex64": 1e-4, "float8_e4m3fn": 0.13, "float8_e5m2": 0.26}


def fresh_nans(found: NDArray[Any], before: NDArray[Any]) -> int:
    """NaNs that were not there already, as they may be in the unwritten part of an array."""
    if not _is_float(found):
        return 0
    return int(numpy.count_nonzero(numpy.isnan(found) & ~numpy.isnan(before)))


def mismatch(
    found: NDArray[Any], reference: NDArray[Any], dtype: str | None, tolerance: Tolerance | None
) -> str | None:
    """How `found` differs, or None if it is close enough.

    Without a `tolerance`, integers must be equal. Floats get a relative one by type, which also
    applies to the reference's typical size, since a sum that cancels keeps its terms' rounding.
    """
    if found.tobytes() == reference.tobytes():
        return None
    if dtype is None:
        return "holds other bytes"
    if tolerance is None and not _is_float(found):
        wrong = found != reference
    else:
        wide = numpy.complex128 if found.dtype.kind == "c" else numpy.float64
        with numpy.errstate(all="ignore"):
            found, reference = found.astype(wide), reference.astype(wide)
            tolerance = tolerance or _default(dtype, reference)
            close = numpy.isclose(found, reference, tolerance.rtol, tolerance.atol, equal_nan=True)
        wrong = ~close
    if not (count := int(numpy.count_nonzero(wrong))):
        return None
    first = tuple(int(i) for i in numpy.unravel_index(numpy.argmax(wrong), wrong.shape))
    return (
        f"differs in {count} of {wrong.size} elements, first at {list(first)}: "
        f"{found[first]:.6g} for {reference[first]:.6g}"
    )


def _default(dtype: str, reference: NDArray[Any]) -> Tolerance:
    # The median, so that a few huge values, such as a mask's, excuse nothing.
    sizes = numpy.abs(reference[numpy.isfinite(reference) & (reference != 0)])
    rtol = _RELATIVE.get(dtype, 0)
    return Tolerance(rtol, rtol * float(numpy.median(sizes)) if sizes.size else 0)


def _is_float(array: NDArray[Any]) -> bool:
    return array.dtype.kind == "c" or "float" in array.dtype.name
