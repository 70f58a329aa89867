import numpy as np
import pytest

from tests.recipes.reference import DTYPES, assert_close, wide

pytestmark = pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)


@pytest.mark.parametrize("tuned", [{}, {"THREADS": 128, "ITEMS": 1}], ids=str)
def test_axpy_matches_numpy(quickstart, upload, normal, dtype, tuned):
    x, y = normal(2501), normal(2501)
    result = upload(y)
    quickstart["axpy"].specialize(**tuned)(-1.5, upload(x), result, x.size)
    assert_close(result.to_numpy(), -1.5 * wide(x) + wide(y))


@pytest.mark.parametrize("cols", [1, 130, 1001])
def test_row_sum_matches_numpy(quickstart, upload, normal, dtype, cols):
    x = normal(3, cols)
    sums = upload(np.full(3, np.nan, np.float32))
    quickstart["row_sum"](upload(x), sums, cols)
    assert_close(sums.to_numpy(), wide(x).sum(axis=1), noise=1e-4)
