"""A served program launches what it would under stock Triton: code, geometry and arguments."""

from pathlib import Path

import pytest

from tests.extras.capture.program import Program

HERE = Path(__file__).parent


@pytest.mark.parametrize("device", ["h100", "a100"])
def test_every_way_of_launching(tmp_path, device):
    files = {"main.py": (HERE / "features.py").read_bytes()}
    program = Program(tmp_path).capture(files, devices=[device])
    report = program.json("ship")
    assert not report["check"]["approximate"]
    stock, served = program.stock(device=device), program.served(device=device)
    assert len(set(stock.names())) == 6
    assert served.launches == stock.launches
    assert served.result == stock.result
    assert not served.stderr
