"""Compares what a candidate wrote with what the reference candidate wrote.

Comparing uses up the race's budget, so only elements whose bits differ are compared as numbers.
"""

from typing import Any

import numpy
from numpy.typing import NDArray

from kbundle.model.recipe import Tolerance

_RELATIVE = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 3e-2}
_RELATIVE |= {"complex128": 1e-9, "complex64": 1e-4, "float8_e4m3fn": 0.13, "float8_e5m2": 0.26}
_CHUNK = 1 << 20
"""How many elements are converted to double precision at once."""


def identical(one: NDArray[Any], other: NDArray[Any]) -> bool:
    return one.shape == other.shape and not _differing(one, other).any()


def fresh_nans(found: NDArray[Any], before: NDArray[Any] | None) -> int:
    """Count the NaNs that were not there `before`. An array's unwritten part may hold old ones."""
    if not _is_float(found) or not (nans := numpy.isnan(found)).any():
        return 0
    return int(numpy.count_nonzero(nans if before is None else ~numpy.isnan(before[nans])))


def mismatch(
    found: NDArray[Any], reference: NDArray[Any], dtype: str | None, tolerance: Tolerance | None
) -> str | None:
    """Describe how `found` differs from `reference`, or return None if it is close enough.

    Without a `tolerance`, integers must be equal. Floats then get a relative tolerance by type, and
    an absolute one of that times the reference's typical magnitude, since a sum that cancels keeps
    the rounding errors of its terms.
    """
    if (found.shape, found.dtype) != (reference.shape, reference.dtype):
        return f"is {found.dtype}{list(found.shape)} for {reference.dtype}{list(reference.shape)}"
    if not (suspects := numpy.flatnonzero(_differing(found, reference))).size:
        return None
    if dtype is None:
        return "holds other bytes"
    if not _is_float(found):
        # A relative tolerance that is meant for a kernel's values must not excuse its indices.
        tolerance = Tolerance(0, tolerance.atol if tolerance else 0)
    tolerance = tolerance or _default(dtype, reference)
    ours, theirs = found.reshape(-1), reference.reshape(-1)
    chunks = numpy.split(suspects, range(_CHUNK, suspects.size, _CHUNK))
    wrong = numpy.concatenate([at[~_close(ours[at], theirs[at], tolerance)] for at in chunks])
    if not wrong.size:
        return None
    first = [int(index) for index in numpy.unravel_index(wrong[0], found.shape)]
    return (
        f"differs in {wrong.size} of {found.size} elements, first at {first}: "
        f"{ours[wrong[0]]!s} for {theirs[wrong[0]]!s}"
    )


def _differing(one: NDArray[Any], other: NDArray[Any]) -> NDArray[numpy.bool_]:
    bits = f"{'u' if one.itemsize in (1, 2, 4, 8) else 'V'}{one.itemsize}"
    return numpy.asarray(one.view(bits) != other.view(bits))


def _close(found: NDArray[Any], reference: NDArray[Any], tolerance: Tolerance) -> NDArray[Any]:
    if not _is_float(found):
        # Unsigned arithmetic gives the exact gap, where floats would round 64-bit values.
        high, low = numpy.maximum(found, reference), numpy.minimum(found, reference)
        return numpy.asarray(high.astype(numpy.uint64) - low.astype(numpy.uint64) <= tolerance.atol)
    with numpy.errstate(all="ignore"):
        pair = _widened(found), _widened(reference)
        return numpy.asarray(numpy.isclose(*pair, tolerance.rtol, tolerance.atol, equal_nan=True))


def _default(dtype: str, reference: NDArray[Any]) -> Tolerance:
    # The median is used so that a few huge values, such as a mask's, do not widen the tolerance. An
    # odd step keeps the sample from following one column.
    with numpy.errstate(all="ignore"):
        sample = _widened(reference.reshape(-1)[:: reference.size // _CHUNK | 1])
    sizes = numpy.abs(sample[numpy.isfinite(sample) & (sample != 0)])
    rtol = _RELATIVE.get(dtype, 0)
    return Tolerance(rtol, rtol * float(numpy.median(sizes)) if sizes.size else 0)


def _widened(array: NDArray[Any]) -> NDArray[Any]:
    return array.astype(numpy.complex128 if array.dtype.kind == "c" else numpy.float64)


def _is_float(array: NDArray[Any]) -> bool:
    return array.dtype.kind == "c" or "float" in array.dtype.name
