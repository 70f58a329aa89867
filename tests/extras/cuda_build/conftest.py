import pytest

from tests.extras.capture.conftest import _fusion, program  # noqa: F401
from tests.extras.capture.scenarios import has_cuda_build

collect_ignore = ["programs", "site"]


@pytest.fixture(autouse=True)
def _cuda_build():
    if not has_cuda_build():
        pytest.skip("needs torch's CUDA build")
