"""A server's counts on the device are true in `replay`, in `check` and on the test machine."""

import subprocess
import sys
from pathlib import Path

from tests.extras.cuda_build import machine

MAIN = Path(__file__).parent / "programs" / "bookkeeping.py"


def test_counts_are_true_beside_made_up_tokens(program, tmp_path):
    program.capture({"main.py": MAIN.read_bytes()}, workload='readback = "zeros"')
    program.json("ship")
    variables = machine.environment(tmp_path / "machine", computing=True, logged=False)
    served = [
        sys.executable,
        "-m",
        "kbundle",
        "run",
        *program.folder.glob("*.kbundle"),
        "--on-miss",
        "error",
        "--",
    ]
    for start in ([], served):
        subprocess.run(
            [*start, sys.executable, program.folder / "main.py"], env=variables, check=True
        )
