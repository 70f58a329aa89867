"""Runs the benchmarks, or the named ones, and prints a table."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks.report import measure

GROUPS = (
    "build",
    "bundle",
    "candidates",
    "isolation",
    "launch",
    "nvcc",
    "race",
    "ready",
    "scale",
)
WHEN_NAMED = (
    "builds",
    "capture",
    "compiled",
    "dry_run",
    "dsl",
    "every_config",
    "flashinfer",
    "servers",
)
"""These need the CUDA build of torch, or gigabytes of cubins, and run only when they are named."""


def main() -> None:
    if unknown := set(sys.argv[1:]) - {*GROUPS, *WHEN_NAMED}:
        sys.exit(f"There is no benchmark {min(unknown)!r}. Choose from {', '.join(GROUPS)}.")
    print("| What | Baseline | kbundle | Result | Target |\n| --- | --- | --- | --- | --- |")
    # A process each, since one loads the driver double and another measures memory.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for group in sys.argv[1:] or GROUPS:
            for row in pool.submit(measure, group).result():
                target = row.target if row.met else f"{row.target}: **missed**"
                cells = row.what, row.baseline, row.measured, row.result, target
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
