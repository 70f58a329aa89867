import pytest

from tests.extras.capture.program import Program


@pytest.fixture(autouse=True)
def _fusion(monkeypatch):
    """Triton 3.9 warns in every process until this is set."""
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")


@pytest.fixture
def program(tmp_path):
    return Program(tmp_path / "app")
