"""`chunk_gla` of flash-linear-attention, served from a bundle and under stock Triton.

The CUDA build of torch runs over the dry run's C libraries and the no-op double, so no time is a
GPU's. The stock runs have none of kbundle's hooks.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.report import Row, at_most, best_of, faster
from benchmarks.served import answer
from kbundle.hooks.watching import child_environment
from tests.extras.cuda_build import machine

_RECIPE = """
name = "gla"
devices = ["h100"]
[capture]
untuned = "first"
[workloads.main]
run = ["python", "-m", "benchmarks.gla", "step"]
"""
SHIP = "-m", "kbundle", "ship", "--json"
TIMED = "-m", "benchmarks.gla", "time"
_SERVING = "-m", "kbundle", "run", "gla.kbundle", "--on-miss", "error", "--", sys.executable


@contextmanager
def project() -> Iterator[Path]:
    """A folder with the recipe, and a cache of its own."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "kbundle.toml").write_text(_RECIPE)
        with mock.patch.dict(os.environ, KBUNDLE_CACHE=f"{scratch}/cache"):
            yield Path(scratch)


def on_machine(folder: Path, *words: str, cache: str = "unused") -> Any:
    """The JSON that Python prints, with Triton's cache in the folder of that name."""
    variables = machine.environment(folder / "machines", strict=True, bare=True)
    own = {"CUDA_DOUBLE_QUIET": "1", "TRITON_CACHE_DIR": str(folder / cache)}
    return answer(folder, *words, **variables | own)


def run() -> Iterator[Row]:
    with project() as folder:
        first, again = (answer(folder, *SHIP)["build"] for _ in range(2))
        python = partial(on_machine, folder)
        cold = python(*TIMED, cache="one")
        pairs = [(python(*TIMED, cache="one"), python(*_SERVING, *TIMED)) for _ in range(3)]
        warm, served = (
            {key: min(run[key] for run in runs) for key in cold}
            for runs in zip(*pairs, strict=True)
        )

        what = "First forward and backward, against Triton with"
        yield faster(f"{what} a cold cache", cold["first"], served["first"], 100)
        yield faster(f"{what} a warm cache", warm["first"], served["first"], 3)
        yield smaller("Bytes, against the cache that Triton leaves", folder, "one")
        yield at_most("Host cost of a launch", warm["bare"], served["bare"], 0.8)
        yield at_most("With the library's decorators", warm["wrapped"], served["wrapped"], 0.8)
        yield at_most("Python's start-up under `kbundle run`", *_start_up(), None)
        counts = f"{first['compiled']} compiled", f"{again['compiled']} compiled"
        yield Row("`ship` again, against the cold one", *counts, "", "none", not again["compiled"])


def _start_up() -> list[float]:
    """Of a process that imports neither Triton nor torch."""
    command = [sys.executable, "-c", "pass"]
    watched = child_environment({**os.environ, "KBUNDLE_SERVE": "[]"})
    return best_of(50, *(partial(subprocess.run, command, env=env) for env in (None, watched)))


def smaller(what: str, folder: Path, cache: str) -> Row:
    size = (folder / "gla.kbundle").stat().st_size
    total = sum(path.stat().st_size for path in (folder / cache).rglob("*") if path.is_file())
    ratio = total / size
    return Row(what, f"{total:,}", f"{size:,}", f"{ratio:.0f}x smaller", "300x", ratio >= 300)
