"""A served program launches what it would under stock Triton: code, geometry and arguments."""

from pathlib import Path

import pytest

from tests.extras.capture.program import Program
from tests.project import RECIPES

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


@pytest.mark.parametrize(
    ("path", "readback", "kernels"),
    [
        (RECIPES / "capture" / "train.py", "error", 2),
        (HERE / "llama.py", "zeros", 6),
        (HERE / "gla.py", "error", 9),
    ],
    ids=["recipe", "llama", "gla"],
)
@pytest.mark.cuda_build
def test_programs_on_torch(program, path, readback, kernels):
    program.capture({"main.py": path.read_bytes()}, workload=f'readback = "{readback}"')
    assert not program.json("ship")["check"]["approximate"]
    stock, served = program.stock(), program.served()
    assert len(set(stock.names())) >= kernels
    assert served.launches == stock.launches
