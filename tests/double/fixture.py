"""The `double` fixture."""

from collections.abc import Iterator

import pytest

from tests.double import Double


@pytest.fixture
def double() -> Iterator[Double]:
    """A driver with one H100, not yet initialised. Any violation fails the test."""
    double = Double.attach()
    double.reset()
    yield double
    violations = double.take_violations()
    # Late finalisers then get an error, where they might have blocked behind a hung kernel.
    double.reset()
    assert not violations, "\n".join(violations)
