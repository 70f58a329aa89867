"""Runs jobs on a Dask cluster. Its workers need kbundle and our toolchain, but no shared files.

This module assigns jobs to workers itself. Dask's scheduler can neither keep jobs away from a
worker that has been refused, nor tell a lost worker from a compiler that crashed.
"""

import pickle
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from kbundle.compiler.jobs import CrashError, Job, Outcome, Toolchain
from kbundle.compiler.languages import BACKENDS
from kbundle.compiler.pool import Pool
from kbundle.model.errors import CompileError, Error, UsageError
from kbundle.system.progress import Progress

_CONNECT_TIMEOUT = 15
_NO_WORKER_TIMEOUT = 120
_IDLE_TIMEOUT = 60
_POLL = 0.25
_MAX_LOSSES = 3


class _WorkerRefused(Exception):
    """A worker does not match this machine. The message completes "Worker X is refused: ..."."""


class Cluster:
    def __init__(self, address: str, progress: Progress) -> None:
        try:
            from distributed import Client
        except ImportError:
            raise UsageError("--scheduler needs Dask.", "Install kbundle's `dask` extra.") from None
        try:
            self._client = Client(address, timeout=_CONNECT_TIMEOUT, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            raise CompileError(
                f"Cannot reach a Dask scheduler at {address}: {error}.",
                "Check the address, and that the scheduler is running.",
            ) from None
        self._address, self._progress = address, progress
        self._lock = threading.Lock()
        self._busy: Counter[str] = Counter()
        self._refused: dict[str, str] = {}
        self._seen: tuple[float, dict[str, Any]] = 0, {}
        self._closed = threading.Event()
        self._freed = threading.Event()
        self._threads = ThreadPoolExecutor(max(self.size, 32))

    @property
    def size(self) -> int:
        return max(sum(worker["nthreads"] for worker in self._workers().values()), 1)

    def submit(self, job: Job) -> Future[Outcome]:
        return self._threads.submit(self._run, job)

    def warm_up(self, language: str) -> None:
        """Do nothing, since a cluster's workers are already running."""

    def close(self) -> None:
        self._closed.set()
        self._threads.shutdown(cancel_futures=True)
        self._client.close()

    def _run(self, job: Job) -> Outcome:
        program, losses = job.unit.program, 0
        backend = BACKENDS[program.language]
        payload = pickle.dumps(_RemoteJob(job, backend.revision(), backend.toolchain(program)))
        while losses < _MAX_LOSSES:
            address, name = self._reserve()
            try:
                if (outcome := self._run_on(address, payload)) is not None:
                    local = backend.version
                    _compare(outcome.toolchain, {tool: local(tool) for tool in outcome.toolchain})
                    return outcome
                losses += 1
                self._progress.log(f"Worker {name} was lost. Its batch goes to another worker.")
            except _WorkerRefused as reason:
                with self._lock:
                    if address not in self._refused:
                        self._refused[address] = f"Worker {name} is refused: {reason}."
                        self._progress.log(self._refused[address])
            finally:
                with self._lock:
                    self._busy[address] -= 1
                self._freed.set()
        raise CrashError(f"{losses} workers were lost while they ran it")

    def _run_on(self, address: str, payload: bytes) -> Outcome | None:
        """Run a pickled job on the worker at `address`. Return None if that worker is lost."""
        # The job is sent as bytes for `pickle.loads`, so the scheduler does not need kbundle.
        key = f"kbundle-{uuid.uuid4().hex}"
        future = self._client.submit(pickle.loads, payload, key=key, workers=[address])
        try:
            while address in self._workers() and not self._closed.is_set():
                with suppress(TimeoutError):
                    answer: Outcome | Exception = pickle.loads(future.result(timeout=_POLL))
                    break
            else:
                return None
        except (ImportError, AttributeError) as error:
            raise _WorkerRefused(f"it lacks this release of kbundle ({error})") from None
        except (CancelledError, OSError):
            return None
        except Exception as error:
            if type(error).__name__ in ("KilledWorker", "FutureCancelledError"):
                return None
            raise
        finally:
            with suppress(Exception):
                future.release()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _reserve(self) -> tuple[str, str]:
        """Wait for a free thread on a worker that has not been refused."""
        deadline = time.monotonic() + _NO_WORKER_TIMEOUT
        while not self._closed.is_set():
            workers = self._workers()
            with self._lock:
                self._freed.clear()
                usable = {a: worker for a, worker in workers.items() if a not in self._refused}
                for address, worker in usable.items():
                    if self._busy[address] < worker["nthreads"]:
                        self._busy[address] += 1
                        return address, f"{worker['name']}"
                if workers and not usable:
                    raise CompileError(
                        "\n".join(self._refused.values()) + "\nNo other worker is left.",
                        "Give the workers the same kbundle and CUDA packages as this machine.",
                    )
            if usable:
                deadline = time.monotonic() + _NO_WORKER_TIMEOUT
            elif time.monotonic() > deadline:
                break
            self._freed.wait(_POLL)
        raise CompileError(
            f"The scheduler at {self._address} has had no worker for {_NO_WORKER_TIMEOUT} s.",
            f"Start workers with `dask worker {self._address}`, and build again.",
        )

    def _workers(self) -> dict[str, Any]:
        with self._lock:
            if time.monotonic() - self._seen[0] > _POLL:
                try:
                    if self._client.status != "running":
                        raise OSError(f"the connection is {self._client.status}")
                    info = self._client.sync(self._client.scheduler.identity, n_workers=-1)
                except OSError as error:
                    raise CompileError(
                        f"Lost the Dask scheduler at {self._address}: {error}.",
                        "Build again; finished batches are cached.",
                    ) from None
                self._seen = time.monotonic(), info["workers"]
            return self._seen[1]


@dataclass(frozen=True)
class _RemoteJob:
    """A job that runs when it is unpickled. Unpickling returns the job's pickled answer."""

    job: Job
    revision: str
    toolchain: Toolchain

    def __reduce__(self) -> tuple[Any, ...]:
        return _on_worker, (self.job, self.revision, self.toolchain)


def _on_worker(job: Job, wanted_revision: str, wanted: Toolchain) -> bytes:
    backend = BACKENDS[job.unit.program.language]
    try:
        _compare({"kbundle revision": backend.revision()}, {"kbundle revision": wanted_revision})
        _compare({tool: backend.version(tool) for tool in wanted}, wanted)
        return pickle.dumps(_compilers.run(job))
    except (_WorkerRefused, CrashError, Error) as error:
        return pickle.dumps(error)


def _compare(theirs: Toolchain, ours: Toolchain) -> None:
    for tool, version in theirs.items():
        if version != ours[tool]:
            raise _WorkerRefused(f"it has {tool} {version}, and this machine has {ours[tool]}")


class _Compilers:
    """Keeps a Dask worker's compiler processes between jobs, and stops them once it is idle."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pool: Pool | None = None
        self._running = 0
        self._timer: threading.Timer | None = None

    def run(self, job: Job) -> Outcome:
        with self._lock:
            pool = self._pool = self._pool or Pool()
            self._running += 1
        try:
            return pool.run(job)
        finally:
            with self._lock:
                self._running -= 1
                if self._timer:
                    self._timer.cancel()
                self._timer = threading.Timer(_IDLE_TIMEOUT, self._retire)
                self._timer.daemon = True
                self._timer.start()

    def _retire(self) -> None:
        with self._lock:
            if self._pool and not self._running:
                self._pool.close()
                self._pool = None


_compilers = _Compilers()
