import pytest

from tests.extras.capture.program import Program


@pytest.fixture
def program(tmp_path):
    return Program(tmp_path / "app")
