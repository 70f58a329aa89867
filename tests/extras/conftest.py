from pathlib import Path

import pytest

from tests.extras.capture.scenarios import has_cuda_build

_CUDA_BUILD = Path(__file__).with_name("cuda_build")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda_build: needs torch's CUDA build")


def pytest_itemcollected(item):
    if _CUDA_BUILD in item.path.parents:
        item.add_marker(pytest.mark.cuda_build)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda_build") and not has_cuda_build():
        pytest.skip("needs torch's CUDA build")
