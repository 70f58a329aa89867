"""Gets entries compiled: from the cache where it can, and in batches on the workers otherwise."""

import math
import queue
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from kbundle.compiler.cache import Cache
from kbundle.compiler.jobs import CrashError, Job, Outcome, Unit
from kbundle.compiler.pool import Workers
from kbundle.compiler.sources import Sources
from kbundle.compiler.store import OutcomeStore, job_name
from kbundle.model.candidates import describe
from kbundle.model.errors import CompileError, RecipeError
from kbundle.model.recipe import KernelTable, ParsedRecipe, Recipe
from kbundle.model.source_info import SourceInfo
from kbundle.model.targets import Target
from kbundle.system.progress import Progress

MAX_BATCH = 64
"""Enough to make parsing the headers a small part of the work, and little to lose to Ctrl-C."""


@dataclass(frozen=True)
class EntryResult:
    """The outcome that has one entry's function or rejection."""

    outcome: Outcome
    cached: bool


@dataclass(frozen=True)
class DescribedSources:
    info: dict[str, SourceInfo]
    """By kernel table."""
    outcomes: list[tuple[Unit, Outcome]]


class Builder:
    def __init__(
        self, recipe: ParsedRecipe | Recipe, workers: Workers, progress: Progress | None = None
    ) -> None:
        self._recipe, self._workers = recipe, workers
        self._progress = progress or Progress()
        self.sources = Sources(recipe.folder)
        self._cache = Cache.default()
        self._store = OutcomeStore(self._cache, self.sources)
        self._grew = False
        for name, program in recipe.programs.items():
            if not self.sources.exists(program.source):
                raise RecipeError(
                    f"{recipe.path}: kernels.{name}.source: there is no file {program.source}. "
                    "Paths start from the recipe's folder."
                )

    def describe_sources(self, tables: Mapping[str, KernelTable]) -> DescribedSources:
        """Ask each table's compiler what its source says.

        `#if __CUDA_ARCH__` can hide a kernel from a pattern, so those are read for every target.
        """
        jobs = {}
        for name, table in tables.items():
            for target in table.targets if table.program.is_pattern else table.targets[-1:]:
                unit, entry = Unit.of(table, table.first_params, target)
                jobs[name, target] = replace(self._job(unit, [entry]), describe=True)
        outcomes = self._run_unsplit("Reading", list(jobs.values()))
        by_table: dict[str, dict[Target, Outcome]] = {name: {} for name in tables}
        for (name, target), outcome in zip(jobs, outcomes, strict=True):
            by_table[name][target] = outcome
        return DescribedSources(
            info={name: self._source_info(name, own) for name, own in by_table.items()},
            outcomes=list(zip((job.unit for job in jobs.values()), outcomes, strict=True)),
        )

    def compile(self, wanted: Mapping[Unit, Sequence[str]]) -> dict[Unit, dict[str, EntryResult]]:
        """Compile entries in whatever batches are quickest. A module may hold others too."""
        results = {unit: self._cached(unit, entries) for unit, entries in wanted.items()}
        missing = {u: [e for e in entries if e not in results[u]] for u, entries in wanted.items()}
        batches = _batches(missing, self._workers.size)
        self._collect(results, [self._job(unit, entries) for unit, entries in batches], split=True)
        # Kernels that write a `__device__` variable must share one copy of it with its readers.
        whole = [
            self._job(unit, [e for e, found in done.items() if e in found.outcome.functions])
            for unit, done in results.items()
            if _splits_state(done)
        ]
        self._collect(results, whole, split=False)
        return results

    def compile_alone(self, modules: Sequence[tuple[Unit, Mapping[str, str]]]) -> list[Outcome]:
        """Make modules that hold exactly these entries, whose symbols are known, and no others."""
        jobs = [
            replace(self._job(unit, symbols), symbols=tuple(symbols.values()))
            for unit, symbols in modules
        ]
        return self._run_unsplit("Recompiling", jobs)

    def tidy(self) -> None:
        """Bring the cache back within its limit, if this builder added to it."""
        if self._grew:
            self._cache.collect(self._cache.limit)

    def _source_info(self, table: str, outcomes: Mapping[Target, Outcome]) -> SourceInfo:
        """A pattern may match nothing for some targets, so long as it matches for one."""
        found = {target: o.source_info for target, o in outcomes.items() if o.source_info}
        if len(found) < len(outcomes) or not any(info.entries for info in found.values()):
            # A source that does not compile is reported ahead of a pattern that matches nothing.
            for outcome in sorted(outcomes.values(), key=lambda o: o.source_info is not None):
                for message in outcome.rejected.values():
                    raise CompileError(f"{self._recipe.path}: kernels.{table}: {message}")
        return SourceInfo.merge(found)

    def _job(self, unit: Unit, entries: Iterable[str]) -> Job:
        return Job(unit, tuple(entries), self.sources.snapshot(unit.program))

    def _cached(self, unit: Unit, entries: Sequence[str]) -> dict[str, EntryResult]:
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

    def _collect(
        self, results: dict[Unit, dict[str, EntryResult]], jobs: list[Job], *, split: bool
    ) -> None:
        for job, outcome in self._run("Compiling", jobs, split=split):
            results[job.unit].update(dict.fromkeys(job.entries, EntryResult(outcome, cached=False)))

    def _run_unsplit(self, title: str, jobs: list[Job]) -> list[Outcome]:
        """The outcome of each job as a whole, from the cache or else from a worker."""

        def key(job: Job) -> tuple[Unit, str]:
            return job.unit, job_name(job.entries, job.symbols, job.describe)

        found = {key(job): outcome for job in jobs if (outcome := self._store.outcome(*key(job)))}
        missing = [job for job in jobs if key(job) not in found]
        found |= {key(job): outcome for job, outcome in self._run(title, missing, split=False)}
        return [found[key(job)] for job in jobs]

    def _run(self, title: str, jobs: list[Job], *, split: bool) -> Iterator[tuple[Job, Outcome]]:
        """A batch that crashes is retried in halves, until the culprit has crashed on its own."""
        if not jobs:
            return
        self._progress.begin(title, sum(len(job.entries) for job in jobs))
        finished: queue.SimpleQueue[tuple[Job, bool, Future[Outcome]]] = queue.SimpleQueue()

        def submit(job: Job, retry: bool) -> None:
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
                halves = [job.entries[::2], job.entries[1::2]] if split else [job.entries]
                if retry and not (split and len(job.entries) > 1):
                    raise _crash_error(job, crash) from None
                self._progress.log(f"The compiler crashed on {job.unit.program.source}: {crash}")
                for entries in filter(None, halves):
                    submit(replace(job, entries=entries), retry=True)
                    outstanding += 1
            else:
                self._store.save(job, outcome)
                self._grew = True
                self._progress.advance(len(job.entries))
                yield job, outcome


def can_split(entries: Iterable[str]) -> bool:
    """Only templates can be compiled apart. Any other kernel is compiled whenever its file is."""
    return any("<" in entry for entry in entries)


def _batches(missing: Mapping[Unit, list[str]], workers: int) -> list[tuple[Unit, list[str]]]:
    """Batches sized so that every worker gets the same number of them, the largest first."""
    if not (total := sum(map(len, missing.values()))):
        return []
    rounds = math.ceil(total / (workers * MAX_BATCH))
    size = math.ceil(total / (workers * rounds))
    batches = []
    for unit, entries in missing.items():
        count = math.ceil(len(entries) / size) if can_split(entries) else min(len(entries), 1)
        # Neighbours cost about the same, so dealing them out evens the batches.
        batches += [(unit, entries[start::count]) for start in range(count)]
    return sorted(batches, key=lambda batch: -len(batch[1]))


def _splits_state(done: Mapping[str, EntryResult]) -> bool:
    used = (found.outcome for entry, found in done.items() if entry in found.outcome.functions)
    modules = {id(outcome): outcome.module for outcome in used}.values()
    return len(modules) > 1 and any(module and module.stateful for module in modules)


def _crash_error(job: Job, crash: CrashError) -> CompileError:
    unit = job.unit
    what = job.entries[0] if len(job.entries) == 1 else f"{len(job.entries)} kernels"
    macros = f" with {describe(unit.constants)}" if unit.constants else ""
    return CompileError(
        f"{unit.program.source}: the compiler crashed twice on {what}{macros} for {unit.target}: "
        f"{crash}.\nIf memory ran out, lower -j. Otherwise exclude that candidate with `where`."
    )
