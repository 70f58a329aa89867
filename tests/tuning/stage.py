"""A small project to tune, and a script that plays its kernels on the double.

As a program, this is the project's workload. It reads script.json and appends to launches.log.
"""

import json
import os
import re
import signal
from pathlib import Path

import numpy as np

import kbundle
from tests.double import FAULT, HANG, Double

SOURCE = """
template <int V> __global__ void twice(const float* x, float* y, int n) {
    for (int i = threadIdx.x * V; i < n; i += blockDim.x * V)
        for (int v = 0; v < V && i + v < n; ++v) y[i + v] = 2 * x[i + v];
}
template <int V> __global__ void bump(float* x, int n) {
    for (int i = threadIdx.x * V; i < n; i += blockDim.x * V)
        for (int v = 0; v < V && i + v < n; ++v) x[i + v] += 1;
}
"""

RECIPE = """
name = "app"
targets = ["sm_90"]
devices = ["h100"]

[kernels.twice]
source = "kernels.cu"
entry = "twice<{V}>"
args = ["x", "y", "n"]
tune = { V = [1, 2, 3, 4] }
tune_by = ["pow2(n)"]
grid = [1]
block = [32]

[workloads.main]
run = ["python", "-m", "tests.tuning.stage"]
"""


def floats(double, address, count):
    return np.frombuffer(double.read(address, 4 * count), "float32")


def variant(launch):
    """The first template argument of the launched function."""
    return int(re.search(r"ILi(\d+)E", launch.function)[1])


class Script:
    """Plays `twice` and `bump`. A part is a time in microseconds, or a way of going wrong."""

    def __init__(self, double, parts):
        self.double, self.parts = double, parts

    def __call__(self, launch):
        n = launch.integer(-1)
        part = self.parts.get(n, self.parts)[variant(launch)]
        if part in ("fault", "hang"):
            return FAULT if part == "fault" else HANG
        if part == "interrupt":
            os.kill(os.getpid(), signal.SIGKILL)
        x = floats(self.double, launch.integer(0), n)
        y = 2 * x if "twice" in launch.function else x + 1
        if isinstance(part, str):
            y[-1] = {"wrong": y[-1] + 1, "off": y[-1] * 1.01, "nan": np.nan, "idle": 0}[part]
        if part != "idle":
            self.double.write(launch.integer(-2), y)
        return 1 if isinstance(part, str) else part


def arrays(n):
    """An input, an output and their length."""
    x = np.arange(1, n + 1, dtype="float32")
    return kbundle.to_device(x), kbundle.to_device(np.zeros_like(x)), n


def main():
    sizes = json.loads(Path("script.json").read_text())
    parts = {int(n): dict(enumerate(own, 1)) for n, own in sizes.items()}
    if not kbundle.is_dry_run():
        script = Script(double := Double.attach(), parts)

        def play(launch):
            with open("launches.log", "a") as log:
                print(launch.integer(-1), variant(launch), file=log)
            return script(launch)

        double.on_launch = play
    twice = kbundle.load("app.kbundle")["twice"]
    for n in parts:
        x, y, _ = arrays(n)
        twice(x, y, n)
        assert kbundle.is_dry_run() or (y.to_numpy() == 2 * x.to_numpy()).all()


if __name__ == "__main__":
    main()
