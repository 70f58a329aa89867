"""The first stage's checks. Each runs kbundle as a user does, in processes of its own."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from kbundle.model.devices import Profile
from tests.gpu import comparisons

PROGRAMS = Path(__file__).with_name("programs")
KERNELS = {"eager": ["gate", "row_sum"], "compiled": ["layer_norm", "gelu_backward"]}
# Inductor's configs may sum in different orders, and so may attention's backward pass.
TOLERANCES = {"eager": 0, "compiled": 5e-3}
RECIPE = """\
name = "app"
[[devices]]
name = "{card.name}"
capability = "{capability}"
sm_count = {card.sm_count}
max_shared = {card.max_shared}
[capture]
[workloads.main]
run = ["python", "main.py"]
"""


@dataclass
class Program:
    name: str
    folder: Path
    card: Profile
    deadline: float
    """By `time.monotonic`."""

    def run(self, step, *words):
        """Run Python in the step's own copy of the project, which has its own JIT caches."""
        if not (folder := self.folder / step).exists():
            folder.mkdir(parents=True)
            shutil.copy(PROGRAMS / f"{self.name}.py", folder / "main.py")
            recipe = RECIPE.format(card=self.card, capability=self.card.sm / 10)
            (folder / "kbundle.toml").write_text(recipe)
        caches = {
            "TRITON_CACHE_DIR": str(folder / "triton-cache"),
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor-cache"),
        }
        command, output, log = [sys.executable, *map(str, words)], folder / "out", folder / "log"
        # Files, since a pipe stays open for as long as any descendant lives.
        with output.open("w") as out, log.open("w") as err:
            process = subprocess.Popen(
                command, cwd=folder, env=os.environ | caches, stdout=out, stderr=err
            )
        trouble = self._wait(process)
        said = "".join(path.read_text(errors="replace")[-4000:] for path in (output, log))
        assert not trouble, f"{step}: `{shlex.join(command)}` {trouble}\n{said}"
        return output.read_text()

    def kbundle(self, step, *words):
        return json.loads(self.run(step, "-m", "kbundle", *words, "--json"))

    def trace(self, step, report):
        (trace,) = report["traces"]
        return json.loads((self.folder / step / trace["path"]).read_text())

    @cached_property
    def dry_replay(self):
        return self.kbundle("dry", "replay")

    def outputs(self, step, *prefix):
        self.run(step, *prefix, "main.py", "outputs.npz")
        with np.load(self.folder / step / "outputs.npz") as arrays:
            return dict(arrays)

    def compiled_by_triton(self, step):
        return sorted({path.stem for path in (self.folder / step).rglob("*.cubin")})

    def _wait(self, process):
        try:
            status = process.wait(self.deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            process.terminate()
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                process.kill()
            return "ran past the stage's time limit"
        return f"ended with status {status}" if status else None


def dry_trace_has_the_candidates_of_the_real_one(program, details):
    details["notes"] = program.dry_replay["notes"]
    dry = program.trace("dry", program.dry_replay)
    real = program.trace("real", program.kbundle("real", "replay", "--on-device"))
    comparisons.same_candidates(dry, real, KERNELS[program.name], details)


def served_outputs_are_the_stock_ones(program, details):
    """The bundle is made of the dry trace alone."""
    details["notes"] = program.dry_replay["notes"]
    program.kbundle("dry", "build")
    program.kbundle("dry", "prune")
    serve = "-m", "kbundle", "run", program.folder / "dry/app.kbundle", "--on-miss", "error", "--"
    served, stock = program.outputs("served", *serve, sys.executable), program.outputs("stock")
    assert program.compiled_by_triton("stock"), "the stock run compiled nothing"
    assert not (names := program.compiled_by_triton("served")), f"the served run compiled {names}"
    comparisons.same_outputs(served, stock, TOLERANCES[program.name], details)


def fastest_config_wins(program, details):
    report = program.kbundle("tune", "tune")
    comparisons.fastest_won(report, int((program.folder / "tune/count").read_text()), details)
