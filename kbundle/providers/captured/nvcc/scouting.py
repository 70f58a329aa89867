"""Keeps every core busy for a library that asks for one cubin at a time, as DeepGEMM does.

A dry run launches nothing, so a scouting run gives such a library an empty kernel at once, and the
real one is compiled meanwhile. Only kbundle's cache outlives that run. The workload is then run
again, and is given nothing but real code.
"""

import json
import os
import shutil
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from kbundle.compiler.pool import usable_cores
from kbundle.system.files import write_file
from kbundle.system.processes import MARK
from kbundle.toolkit.building import Builder
from kbundle.toolkit.observing import Rejected
from kbundle.toolkit.request import Request
from kbundle.toolkit.uncapturable import Uncapturable

_JOBS = "deferred"
_EMPTY_KERNEL = 'extern "C" __global__ void kbundle_placeholder() {}\n'


def defer(request: Request, scratch: Path, home: str) -> bool:
    """Queue a copy of the request and give it a placeholder, if that is safe and worth a run."""
    folder, jobs = Path(request.outputs[0]).parent, scratch / _JOBS
    # Only in the scratch folder is the placeholder sure to be gone after the run.
    if request.kinds != ["cubin"] or request.from_ninja or not folder.is_relative_to(scratch):
        return False
    if not jobs.exists():  # One compile alone is sooner done than a second run.
        jobs.mkdir(exist_ok=True)
        return False
    copy = shutil.copytree(folder, jobs / os.urandom(8).hex())
    moved = request.changed(lambda word: word.replace(str(folder), str(copy)))
    if moved.steps[0].depfile or not Path(moved.outputs[0]).is_relative_to(copy):
        return False
    # The compile must not be taken for one of the workload's processes, which end with it.
    variables = {name: value for name, value in os.environ.items() if not name.startswith(MARK)}
    job = [[words := moved.steps[0].words], moved.folder, variables, moved.toolkits]
    write_file(copy.with_suffix(".job"), json.dumps(job).encode(), durable=False)
    (source := copy.with_suffix(".cu")).write_text(_EMPTY_KERNEL)
    command = [words[0], "--cubin", str(source), "-o", request.outputs[0]]
    builder = Builder(empty := Request([command], "/", request.environment, request.toolkits), home)
    (builder.cached() or builder.compile()).deliver(empty)
    return True


@contextmanager
def compiling(scratch: Path, home: str) -> Iterator[None]:
    """Compile what is deferred during the block. Leaving the block waits for the last."""
    started: dict[str, Future[None]] = {}
    pool, is_over = ThreadPoolExecutor(usable_cores()), threading.Event()

    def collect() -> None:
        for path in sorted((scratch / _JOBS).glob("*.job")):
            request = Request(*json.loads(path.read_bytes()))
            path.unlink()
            if request.key not in started:
                started[request.key] = pool.submit(_compile, request, home)

    def watch() -> None:
        while not is_over.wait(0.05):
            collect()

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        try:
            yield
        finally:
            is_over.set()
            watcher.join()
        collect()
        for future in started.values():
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _compile(request: Request, home: str) -> None:
    """The next run meets any failure again, where the program can see it."""
    with suppress(Rejected, Uncapturable, OSError):
        Builder(request, home).compile()
