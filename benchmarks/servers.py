"""The start of vLLM or SGLang, whichever is installed: stock, and served with an empty home folder.

A time runs from the engine's first log line, which follows its imports, to the reply to the first
sampled request. It is the host's, over the dry run's C libraries, and leaves out what the stand-in
machine spends on computing Triton's launches. No time is a GPU's.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.report import Row, at_most, duration, faster
from tests.extras.cuda_build import machine
from tests.extras.servers import models, traffic
from tests.extras.servers.replica import OFFLINE, SERVER, Deployment

_TARGETS = {"vllm": {"dense": 10, "fp8": 20}, "sglang": {"dense": 10}}


def run() -> Iterator[Row]:
    os.environ.update(OFFLINE)
    with tempfile.TemporaryDirectory() as scratch:
        for kind, factor in _TARGETS[SERVER].items():
            (app := Deployment(Path(scratch, kind), kind)).init()
            app.run("ship")
            yield from starts(app, f"{SERVER}, {kind}", factor)
        yield from full_depth(Deployment(Path(scratch, "32b"), "32b"))


def starts(app: Deployment, title: str, factor: float) -> Iterator[Row]:
    models.add_weights(app.model)
    (home := app / "stock").mkdir()
    cold, warm = (_start(app, served=False, home=home) for _ in range(2))
    served = _start(app)
    yield faster(f"{title}: start, against stock with no cache", cold, served, factor)
    yield at_most("The same, against stock with every cache warm", warm, served, 1)
    theirs = sum(path.stat().st_size for path in home.rglob("*") if path.is_file())
    ours = (app / "app.kbundle").stat().st_size
    sizes = f"{theirs:,}", f"{ours:,}", f"{theirs / ours:.1f}x smaller"
    yield Row(
        "Bytes, against the caches that stock leaves", *sizes, "5x smaller", theirs >= 5 * ours
    )


def full_depth(app: Deployment) -> Iterator[Row]:
    """The first replay fills kbundle's cache, and the second is measured."""
    app.init()
    app.run("replay")
    command, quiet = [sys.executable, "-m", "kbundle", "replay"], subprocess.DEVNULL
    began, peak = time.monotonic(), 0
    replay = psutil.Popen(command, cwd=app.folder, stdout=quiet, stderr=quiet)
    while replay.poll() is None:
        with suppress(psutil.Error):
            family = replay, *replay.children(recursive=True)
            peak = max(peak, sum(each.memory_full_info().pss for each in family))
        time.sleep(1)
    assert not replay.returncode
    took, what = time.monotonic() - began, f"{SERVER}: replay of a 32B model"
    yield Row(what, "", duration(took), "", "under 5 minutes", took < 300)
    yield Row(
        "Its peak memory, in all processes",
        "",
        f"{peak / 1e9:.1f} GB",
        "",
        "under 4 GB",
        peak < 4e9,
    )


def _start(app: Deployment, **how: object) -> float:
    with app.replica(**how) as url:
        traffic.complete(url, model="model", prompt="Hello", max_tokens=4, top_k=20, top_p=0.9)
        took = time.monotonic() - app.engine_began
        return took - sum(machine.seconds_computing(app.variables))
