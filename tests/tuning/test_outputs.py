import ml_dtypes
import numpy as np
import pytest

from kbundle.model.recipe import Tolerance
from kbundle.tuning.outputs import fresh_nans, mismatch


@pytest.mark.parametrize(
    ("dtype", "reference", "found", "tolerance", "close"),
    [
        ("float32", [1, 2], [1, 2.0001], None, True),
        ("float32", [1, 2], [1, 2.01], None, False),
        ("float16", [1, 2], [1, 2.01], None, True),
        ("float64", [1, 2], [1, 2.000001], None, False),
        (ml_dtypes.bfloat16, [1, 2], [1, 2.03], None, True),
        (ml_dtypes.float8_e4m3fn, [1, 2], [1, 3], None, False),
        ("complex128", [1j, 2], [-1j, 2], None, False),
        ("float32", [1e-9, 2e-9], [0, 0], None, False),
        ("float32", [1, 1, 1e-9], [1, 1, -1e-9], None, True),
        ("float32", [1, 1, -1e30], [1, 2, -1e30], None, False),
        ("float32", [0.0, np.inf], [-0.0, np.inf], Tolerance(0, 0), True),
        ("float32", [1, 2], [1, np.inf], Tolerance(1, 1), False),
        ("int32", [1000], [1001], Tolerance(0.01, 0.01), False),
        ("int8", [-1, 5], [0, 4], Tolerance(0, 1), True),
        ("int8", [-128], [127], Tolerance(0, 1), False),
        ("int64", [2**62], [2**62 + 1], None, False),
        ("bool", [True], [False], None, False),
        ("float32", 1, 2, None, False),
        ("float32", [1, 2], [1], None, False),
    ],
)
def test_closeness_suits_the_type(dtype, reference, found, tolerance, close):
    reference, found = np.array(reference, dtype), np.array(found, dtype)
    assert (mismatch(found, reference, found.dtype.name, tolerance) is None) == close


def test_memory_of_unknown_type_must_hold_the_same_bytes():
    one, other = np.frombuffer(b"abcdef", "V3"), np.frombuffer(b"abcdeF", "V3")
    assert mismatch(one, one.copy(), None, None) is None
    assert mismatch(one, other, None, Tolerance(1, 1)) == "holds other bytes"


def test_report_counts_every_wrong_element_of_a_large_array():
    reference = np.ones((3, 1 << 19), "float32")
    found = reference + np.float32(1e-6)
    found[1, 7] = found[2, -1] = 5
    report = mismatch(found, reference, "float32", None)
    assert report == "differs in 2 of 1572864 elements, first at [1, 7]: 5.0 for 1.0"


def test_only_new_nans_count():
    found = np.array([np.nan, np.nan, 1])
    assert fresh_nans(found, np.array([np.nan, 0, np.nan])) == 1
    assert fresh_nans(found, None) == 2
