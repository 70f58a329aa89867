"""Runs jobs in worker processes on this machine. A worker that dies loses only its own job.

`multiprocessing` will not do: it imports the user's `__main__` again under `jit`, and its pools
break as a whole when one worker is killed.
"""

import math
import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from kbundle.compiler.jobs import CrashError, Job, Outcome, SpentWorkerError
from kbundle.system.processes import ProcessGroup, describe_exit


class Workers(Protocol):
    @property
    def size(self) -> int:
        """How many jobs run at once."""

    def submit(self, job: Job) -> Future[Outcome]:
        """Start a job. The future raises CrashError if the compiler or its worker dies."""

    def warm_up(self, language: str) -> None:
        """Prepare for jobs in this language, which may follow. This is only a hint."""

    def close(self) -> None:
        """Stop at once, abandoning what is under way."""


class Pool:
    """A pool of local workers, which are started only as jobs need them."""

    def __init__(self, size: int | None = None) -> None:
        self.size = size or usable_cores()
        self._threads = ThreadPoolExecutor(self.size)
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        self._group: ProcessGroup | None = None
        self._starting = threading.Lock()
        self._closed = False

    def submit(self, job: Job) -> Future[Outcome]:
        return self._threads.submit(self.run, job)

    def warm_up(self, language: str) -> None:
        if self._idle.empty():
            self._idle.put(self._start(language))

    def run(self, job: Job) -> Outcome:
        try:
            worker = self._idle.get_nowait()
        except queue.Empty:
            worker = self._start()
        answer = worker.run(job)
        if isinstance(answer, SpentWorkerError):
            worker.close()
            answer = (worker := self._start()).run(job)
        self._idle.put(worker)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._starting:
            self._closed = True
            if self._group:
                self._group.close()
        while not self._idle.empty():
            self._idle.get().close()

    def _start(self, *languages: str) -> "_Worker":
        with self._starting:
            if self._closed:
                raise CrashError("the build has stopped")
            self._group = self._group or ProcessGroup()
            return _Worker(self._group, *languages)


class _Worker:
    def __init__(self, group: ProcessGroup, *languages: str) -> None:
        scratch = Path(tempfile.mkdtemp(dir=group.scratch))
        self._log = scratch / "log"
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        with self._log.open("wb") as log:
            self._process = group.start(
                [sys.executable, "-P", "-m", "kbundle.compiler.worker", str(scratch), *languages],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**os.environ, "PYTHONPATH": path, "PYTHONHASHSEED": "0"},
            )

    def run(self, job: Job) -> Outcome | Exception:
        jobs, answers = self._process.stdin, self._process.stdout
        assert jobs is not None
        assert answers is not None
        try:
            pickle.dump(job, jobs)
            jobs.flush()
            answer: Outcome | Exception = pickle.load(answers)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.close()
            raise CrashError(self._crash_message()) from None
        return answer

    def close(self) -> None:
        for pipe in (self._process.stdin, self._process.stdout):
            with suppress(OSError):
                if pipe:
                    pipe.close()

    def _crash_message(self) -> str:
        how = f"it {describe_exit(self._process.wait())}"
        with suppress(OSError, IndexError):
            how += ": " + self._log.read_text(errors="replace").strip().splitlines()[-1]
        return how


def usable_cores() -> int:
    """Count the cores that this process may use, within a container's CPU quota."""
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores
