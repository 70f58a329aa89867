"""Gets the outcomes of jobs: from the cache where it can, and from the workers otherwise."""

import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from kbundle.compiler.cache import Cache
from kbundle.compiler.jobs import CrashError, Job, Outcome, Unit
from kbundle.compiler.pool import Workers
from kbundle.compiler.sources import Sources
from kbundle.compiler.store import OutcomeStore
from kbundle.model.errors import CompileError
from kbundle.system.progress import Progress


@dataclass(frozen=True)
class EntryResult:
    """The outcome that has one entry's function or rejection."""

    outcome: Outcome
    cached: bool


class Runner:
    def __init__(
        self,
        sources: Sources,
        workers: Workers,
        progress: Progress | None,
        crash_error: Callable[[Job, CrashError], CompileError],
    ) -> None:
        self._sources, self._workers, self._crash_error = sources, workers, crash_error
        self._progress = progress or Progress()
        self._cache = Cache.default()
        self._store = OutcomeStore(self._cache, sources)

    def cached(self, unit: Unit, entries: Sequence[str]) -> dict[str, EntryResult]:
        wanted = set(entries)
        outcomes = []
        for outcome in self._store.outcomes(unit):
            if covered := wanted.intersection([*outcome.functions, *outcome.rejected]):
                outcomes.append((covered, outcome))
        found = {}
        # The widest batch is applied last, so a unit that was compiled as one module stays one.
        for covered, outcome in sorted(outcomes, key=lambda o: len(wanted & o[1].functions.keys())):
            found.update(dict.fromkeys(covered, EntryResult(outcome, cached=True)))
        return found

    def results(self, title: str, jobs: list[Job]) -> list[EntryResult]:
        """Return one outcome for each job, without splitting any job. Equal jobs run once."""

        def key(job: Job) -> tuple[Unit, str]:
            return job.unit, job.name

        found, missing = {}, []
        for name, job in {key(job): job for job in jobs}.items():
            if outcome := self._store.outcome(*name):
                found[name] = EntryResult(outcome, cached=True)
            else:
                missing.append(job)
        for job, outcome in self.run(title, missing, split=False):
            found[key(job)] = EntryResult(outcome, cached=False)
        return [found[key(job)] for job in jobs]

    def run(self, title: str, jobs: list[Job], *, split: bool) -> Iterator[tuple[Job, Outcome]]:
        """Run the jobs on the workers, and yield each with its outcome as it finishes.

        A job that crashes is retried once. With `split`, a batch that crashes is retried in halves,
        until the entry to blame has crashed on its own.
        """
        if not jobs:
            return
        self._progress.begin(title, sum(len(job.entries) or 1 for job in jobs))
        finished: queue.SimpleQueue[tuple[Job, bool, Future[Outcome]]] = queue.SimpleQueue()

        def submit(job: Job, retry: bool) -> None:
            if not job.translated:
                job = replace(job, snapshot=self._sources.snapshot(job.unit.program))
            future = self._workers.submit(job)
            future.add_done_callback(lambda done: finished.put((job, retry, done)))

        for job in jobs:
            submit(job, retry=False)
        outstanding = len(jobs)
        while outstanding:
            job, retry, future = finished.get()
            outstanding -= 1
            try:
                outcome = future.result()
            except CrashError as crash:
                halve = split and len(job.entries) > 1
                halves = [job.entries[::2], job.entries[1::2]] if halve else [job.entries]
                if retry and not halve:
                    raise self._crash_error(job, crash) from None
                self._progress.log(f"The compiler crashed on {job.unit.program.source}: {crash}")
                for entries in halves:
                    submit(replace(job, entries=entries), retry=True)
                    outstanding += 1
            else:
                if job.translated:
                    outcome = outcome.after(job.translated)
                elif self._sources.extend_snapshot(job, outcome):
                    submit(job, retry)
                    outstanding += 1
                    continue
                self._store.save(job, outcome)
                self._progress.advance(len(job.entries) or 1)
                yield job, outcome
        self._cache.tidy(eager=False)
