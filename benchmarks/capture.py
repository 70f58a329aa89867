"""`chunk_gla` of flash-linear-attention, served from a bundle and under stock Triton.

The driver is the no-op double and torch is the dry run's, so no time is a GPU's.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.report import Row, at_most, best_of, faster
from benchmarks.served import answer
from kbundle.hooks.watching import reaching

_RECIPE = """
name = "gla"
devices = ["h100"]
[capture]
untuned = "first"
[workloads.main]
run = ["python", "-m", "benchmarks.gla", "step"]
"""


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "kbundle.toml").write_text(_RECIPE)

        def python(*words: str, cache: str = "unused") -> Any:
            return answer(folder, *words, TRITON_CACHE_DIR=str(folder / cache))

        first, again = (python("-m", "kbundle", "ship", "--json")["build"] for _ in range(2))
        size = (folder / "gla.kbundle").stat().st_size
        serving = "-m", "kbundle", "run", "gla.kbundle", "--on-miss", "error", "--", sys.executable
        timed = "-m", "benchmarks.gla", "time"
        cold = python(*timed, cache="one")
        pairs = [(python(*timed, cache="one"), python(*serving, *timed)) for _ in range(3)]
        warm, served = (
            {key: min(run[key] for run in runs) for key in cold}
            for runs in zip(*pairs, strict=True)
        )
        tuning = python(*timed, "--every-config", cache="every")

        what = "First forward and backward, against Triton with"
        yield faster(f"{what} a cold cache", cold["first"], served["first"], 100)
        yield faster(f"{what} a warm cache", warm["first"], served["first"], 3)
        yield _smaller("Bytes, against the cache that Triton leaves", folder / "one", size)
        yield faster(f"{what} a cold cache and every config", tuning["first"], served["first"], 100)
        yield _smaller("Bytes, against the cache that it then leaves", folder / "every", size)
        yield at_most("Host cost of a launch", warm["bare"], served["bare"], 0.8)
        yield at_most("With the library's decorators", warm["wrapped"], served["wrapped"], 0.8)
        yield at_most("Python's start-up under `kbundle run`", *_start_up(), None)
        counts = f"{first['compiled']} compiled", f"{again['compiled']} compiled"
        yield Row("`ship` again, against the cold one", *counts, "", "none", not again["compiled"])


def _start_up() -> list[float]:
    """Of a process that imports neither Triton nor torch."""
    command = [sys.executable, "-c", "pass"]
    watched = reaching({**os.environ, "KBUNDLE_SERVE": "[]"})
    return best_of(50, *(partial(subprocess.run, command, env=env) for env in (None, watched)))


def _smaller(what: str, cache: Path, size: int) -> Row:
    total = sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())
    ratio = total / size
    return Row(what, f"{total:,}", f"{size:,}", f"{ratio:.0f}x smaller", "300x", ratio >= 300)
