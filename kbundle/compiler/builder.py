"""Compiles a recipe's entries, in the batches that finish soonest."""

from collections.abc import Mapping, Sequence

from kbundle.compiler.batching import batches
from kbundle.compiler.index import DescribedSources, Index
from kbundle.compiler.jobs import CrashError, Job, Outcome, Unit
from kbundle.compiler.pool import Workers
from kbundle.compiler.ready.index import ReadyIndex
from kbundle.compiler.ready_files import ReadyFiles
from kbundle.compiler.runner import EntryResult as EntryResult
from kbundle.compiler.runner import Runner
from kbundle.compiler.sources import Sources
from kbundle.compiler.translations import Translations
from kbundle.model.candidates import Value, describe
from kbundle.model.errors import CompileError, shortened
from kbundle.model.recipe import KernelSpec, ParsedRecipe, Program
from kbundle.model.targets import Target
from kbundle.system.progress import Progress

INDEXES = (ReadyIndex, Index)


def index_of(program: Program) -> type[Index]:
    return next(kind for kind in INDEXES if kind.takes(program))


class Builder:
    def __init__(
        self,
        recipe: ParsedRecipe,
        workers: Workers,
        progress: Progress | None = None,
        ready: ReadyFiles | None = None,
    ) -> None:
        """Pass `ready` to make the build fail if ready files change after `ready` read them."""
        self._workers, self.sources = workers, Sources(recipe.folder)
        self.sources.ready = ready or self.sources.ready
        self._runner = Runner(self.sources, workers, progress, _crash_error)
        self._translations = Translations(recipe, self._runner)
        self._indexes = {kind: kind(recipe, self.sources, self._run_unsplit) for kind in INDEXES}

    def describe_sources(self) -> DescribedSources:
        """Read from the sources what `ParsedRecipe.complete` needs to know of them."""
        described = DescribedSources()
        for index in self._indexes.values():
            index.describe(described)
        return described

    def place(
        self, spec: KernelSpec, params: Mapping[str, Value], target: Target
    ) -> tuple[Unit, str] | None:
        """Return a candidate's unit and entry, or None if it has no code for the target."""
        return self._index(spec.program).place(spec, params, target)

    def needs_compiler(self, unit: Unit) -> bool:
        return not self._index(unit.program).finished(unit)

    def compile(self, wanted: Mapping[Unit, Sequence[str]]) -> dict[Unit, dict[str, EntryResult]]:
        """Compile the entries in the quickest batches. A module may hold other entries too."""
        results = {unit: self._already_built(unit, entries) for unit, entries in wanted.items()}
        missing = (Job(u, tuple(e for e in wanted[u] if e not in results[u])) for u in wanted)
        jobs = self._with_translations([job for job in missing if job.entries])
        self._collect(results, batches(jobs, self._workers.size), split=True)
        # Kernels that write a `__device__` variable must share one copy of it with its readers.
        whole = [
            Job(unit, tuple(e for e, found in done.items() if e in found.outcome.functions))
            for unit, done in results.items()
            if _splits_state(done)
        ]
        self._collect(results, self._with_translations(whole), split=False)
        return results

    def compile_alone(self, modules: Sequence[tuple[Unit, Mapping[str, str]]]) -> list[Outcome]:
        """Compile modules that each hold exactly the given entries, which map to their symbols.

        A unit that needs no compiler is returned as it is, with every kernel that it has.
        """
        done = {unit: self._index(unit.program).finished(unit) for unit, _ in modules}
        jobs = [Job(u, tuple(s), symbols=tuple(s.values())) for u, s in modules if not done[u]]
        made = iter(self._run_unsplit("Recompiling", jobs))
        return [done[unit] or next(made) for unit, _ in modules]

    def _index(self, program: Program) -> Index:
        return self._indexes[index_of(program)]

    def _already_built(self, unit: Unit, entries: Sequence[str]) -> dict[str, EntryResult]:
        if outcome := self._index(unit.program).finished(unit):
            return dict.fromkeys(entries, EntryResult(outcome, cached=True))
        return self._runner.cached(unit, entries)

    def _collect(
        self, results: dict[Unit, dict[str, EntryResult]], jobs: list[Job], *, split: bool
    ) -> None:
        for job, outcome in self._runner.run("Compiling", jobs, split=split):
            results[job.unit].update(dict.fromkeys(job.entries, EntryResult(outcome, cached=False)))

    def _run_unsplit(self, title: str, jobs: list[Job]) -> list[Outcome]:
        results = self._runner.results(title, self._with_translations(jobs))
        return [result.outcome for result in results]

    def _with_translations(self, jobs: list[Job]) -> list[Job]:
        self._translations.prepare(job.unit for job in jobs)
        return list(map(self._translations.attach, jobs))


def _splits_state(done: Mapping[str, EntryResult]) -> bool:
    """Whether the entries are in several modules, of which any has a written variable."""
    used = (found.outcome for entry, found in done.items() if entry in found.outcome.functions)
    modules = {id(outcome): outcome.module for outcome in used}.values()
    return len(modules) > 1 and any(module and module.stateful for module in modules)


def _crash_error(job: Job, crash: CrashError) -> CompileError:
    unit = job.unit
    what = job.entries[0] if len(job.entries) == 1 else f"{len(job.entries) or 'its'} kernels"
    macros = f" with {describe(unit.constants)}" if unit.constants else ""
    return CompileError(
        f"{shortened(unit.program.source)}: the compiler crashed twice on {what}{macros} for "
        f"{unit.target}: {crash}.\n",
        "If memory ran out, lower -j. Otherwise exclude that candidate with `where`.",
    )
