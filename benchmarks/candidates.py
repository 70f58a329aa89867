"""A captured kernel with many candidates: what finding one costs, and what tuning one more does.

The driver is the double, so no time is a GPU's.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median

import triton
import triton.language as tl

import kbundle
from benchmarks.report import Row, at_most, seconds
from benchmarks.served import answer
from tests import double

_COUNT = 1000
_RECIPE = """
name = "app"
devices = ["h100"]
[capture]
[workloads.main]
run = ["python", "-m", "benchmarks.candidates", {}]
"""


class _Buffer:
    dtype = tl.float32

    def data_ptr(self) -> int:
        return 1 << 60


@triton.jit
def fill(x, n, SHIFT: tl.constexpr):
    tl.store(x, n + SHIFT)


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        recipe, python = Path(scratch, "kbundle.toml"), partial(answer, Path(scratch))
        recipe.write_text(_RECIPE.format('"launch"'))
        python("-m", "kbundle", "ship", "--json")
        serving = "-m", "kbundle", "run", "app.kbundle", "--on-miss", "error", "--", sys.executable
        times = python(*serving, "-m", __name__, "time")
        against = f"among {_COUNT:,} candidates, against an exact match"
        for kind in ("inexact match", "miss"):
            first, *later = times[kind]
            yield at_most(f"A new {kind} {against}", median(times["exact"]), median(later), 3)
            yield at_most(f"The kernel's first {kind}", median(times["exact"]), first, None)

        def tune(configs: int, *flags: str) -> int:
            recipe.write_text(_RECIPE.format(f'"tune", "{configs}"'))
            python("-m", "kbundle", "tune", "--json", *flags, **double.environment())
            return len(json.loads(Path(scratch, "timed.json").read_text()))

        _, added, everything = tune(3), tune(4), tune(4, "--retune")
        what = "Configs that `tune` times when one is added to three, against `--retune`"
        yield Row(what, str(everything), str(added), "", "2", added == 2)


def _launch(n: int, shift: int) -> None:
    with suppress(kbundle.KernelMissingError):
        fill[(1,)](_Buffer(), n, shift)


def _time() -> dict[str, list[float]]:
    _launch(7, 0)
    calls = {"exact": (7, 100), "inexact match": (16, 200), "miss": (7, _COUNT)}
    return {
        kind: [seconds(partial(_launch, n, shift)) for shift in range(start, start + 50)]
        for kind, (n, start) in calls.items()
    }


def _tune(count: int) -> None:
    timed = set()
    double.Double.attach().on_launch = lambda launch: timed.add(launch.grid) or 10 * launch.grid[0]
    configs = [triton.Config({"SHIFT": shift + 1}) for shift in range(count)]
    triton.autotune(configs, [])(fill)[lambda meta: (meta["SHIFT"],)](_Buffer(), 7)
    Path("timed.json").write_text(json.dumps([*timed]))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["launch"]:
            for shift in range(_COUNT):
                _launch(7, shift)
        case ["time"]:
            print(json.dumps(_time()))
        case ["tune", count]:
            _tune(int(count))
