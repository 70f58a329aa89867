"""FlashInfer's autotuner has only made-up times in a dry run, so every tactic's kernel ships."""

from importlib.util import find_spec

import pytest

from tests.extras.capture.program import Program

MAIN = """
import torch, triton, triton.language as tl
from flashinfer.autotuner import AutoTuner, TunableRunner, TuningConfig, autotune

@triton.jit
def fill(x, ROWS: tl.constexpr, TACTIC: tl.constexpr):
    tl.store(x, ROWS + TACTIC)

class Runner(TunableRunner):
    def get_valid_tactics(self, inputs, profile):
        return [1, 2, 3]

    def forward(self, inputs, tactic=-1, do_preparation=False, **_):
        fill[(1,)](inputs[0], len(inputs[0]), tactic)

def operation(rows):
    inputs = [torch.empty(rows, device="cuda")]
    runner, tactic = AutoTuner.get().choose_one("fill", [Runner()], TuningConfig(), inputs)
    runner(inputs, tactic=tactic)

with autotune():
    operation(8)
operation(7)
"""


@pytest.mark.skipif(not find_spec("flashinfer"), reason="needs FlashInfer")
def test_a_later_call_ships_the_kernel_of_every_tactic_that_could_have_won(tmp_path):
    table = "host_code = true"
    program = Program(tmp_path).capture(
        {"main.py": MAIN}, table=table, workload='readback = "zeros"'
    )
    program.run("ship")
    shipped = (item["params"] for item in program.json("inspect", "app.kbundle")["candidates"])
    assert {params["TACTIC"] for params in shipped if params["ROWS"] == 7} >= {1, 2, 3}
