"""Gets a recipe's entries compiled, in the batches that are quickest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kbundle.compiler import elf
from kbundle.compiler.batching import batches
from kbundle.compiler.cache import Cache
from kbundle.compiler.jobs import CrashError, Job, Outcome, Unit
from kbundle.compiler.languages import LANGUAGES
from kbundle.compiler.pool import Workers
from kbundle.compiler.ready import fatbin
from kbundle.compiler.ready.index import ReadyIndex
from kbundle.compiler.ready.pieces import EXTRACT
from kbundle.compiler.runner import EntryResult as EntryResult
from kbundle.compiler.runner import Runner
from kbundle.compiler.sources import Sources
from kbundle.compiler.translations import Translations
from kbundle.model.candidates import Value, describe
from kbundle.model.errors import CompileError, RecipeError
from kbundle.model.recipe import KernelSpec, KernelTable, ParsedRecipe, Program
from kbundle.model.source_info import SourceInfo
from kbundle.model.targets import Target
from kbundle.system.progress import Progress


@dataclass(frozen=True)
class DescribedSources:
    info: dict[str, SourceInfo]
    """By kernel table."""
    outcomes: list[tuple[Unit, Outcome]]
    notes: list[str]


class Builder:
    def __init__(
        self, recipe: ParsedRecipe, workers: Workers, progress: Progress | None = None
    ) -> None:
        self._recipe, self._workers = recipe, workers
        self.sources = Sources(recipe.folder)
        self._runner = Runner(self.sources, workers, progress, _crash_error)
        self._translations = Translations(recipe, self._runner)
        self._ready = ReadyIndex(self.sources.ready, recipe.source_dependent)
        for name, program in recipe.programs.items():
            if not LANGUAGES[program.language].ready and (problem := self._unfit(program)):
                raise RecipeError(f"{recipe.path}: kernels.{name}.source: {problem}")

    def describe_sources(self, tables: Mapping[str, KernelTable]) -> DescribedSources:
        """Ask each table's compiler what its source says.

        `#if __CUDA_ARCH__` can hide a kernel from a pattern, so those are read for every target.
        """
        ready = {name: self._ready.describe(t) for name, t in tables.items() if t.language.ready}
        tables = {name: table for name, table in tables.items() if name not in ready}
        jobs = {}
        for name, table in tables.items():
            for target in table.targets if table.program.is_pattern else table.targets[-1:]:
                unit, entry = Unit.of(table, table.first_params, target)
                jobs[name, target] = Job(unit, (entry,), describe=True)
        outcomes = self._run_unsplit("Reading", list(jobs.values()))
        by_table: dict[str, dict[Target, Outcome]] = {name: {} for name in tables}
        for (name, target), outcome in zip(jobs, outcomes, strict=True):
            by_table[name][target] = outcome
        return DescribedSources(
            info={name: self._source_info(name, own) for name, own in by_table.items()} | ready,
            outcomes=list(zip((job.unit for job in jobs.values()), outcomes, strict=True)),
            notes=self._ready.notes,
        )

    def place(
        self, spec: KernelSpec, params: Mapping[str, Value], target: Target
    ) -> tuple[Unit, str] | None:
        """A candidate's unit and its entry there. None if it is ready code for other targets."""
        return (self._ready.place if spec.language.ready else Unit.of)(spec, params, target)

    def compile(self, wanted: Mapping[Unit, Sequence[str]]) -> dict[Unit, dict[str, EntryResult]]:
        """Compile entries in whatever batches are quickest. A module may hold others too."""
        results = {unit: self._at_hand(unit, entries) for unit, entries in wanted.items()}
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
        """Make modules that hold exactly these entries, whose symbols are known.

        Machine code is given as it is, with every kernel that it has.
        """
        ready = self._ready.machine_code
        jobs = [Job(u, tuple(s), symbols=tuple(s.values())) for u, s in modules if u not in ready]
        made = iter(self._run_unsplit("Recompiling", jobs))
        return [ready.get(unit) or next(made) for unit, _ in modules]

    def tidy(self) -> None:
        """Bring the cache back within its limit, if this process has added to it."""
        Cache.default().tidy(eager=True)

    def _unfit(self, program: Program) -> str | None:
        """Why a source cannot go to a compiler, if it cannot."""
        source = program.source
        found = self.sources.look(program.language, source)
        if not self.sources.exists(program):
            fix = "Paths start from the recipe's folder."
            if found or self.sources.ready.paths(source):
                fix = 'For a folder of ready code, write a glob such as "cubins/*.cubin".'
            return f"there is no file {source}. {fix}"
        data = (found and found.data) or b""
        if elf.is_host_code(data):
            return f"{source} is host code. {EXTRACT}"
        if data.startswith((elf.MAGIC, fatbin.MAGIC)):
            return f'{source} is machine code. Set language = "cubin".'
        return None

    def _at_hand(self, unit: Unit, entries: Sequence[str]) -> dict[str, EntryResult]:
        if outcome := self._ready.machine_code.get(unit):
            return dict.fromkeys(entries, EntryResult(outcome, cached=True))
        return self._runner.cached(unit, entries)

    def _source_info(self, table: str, outcomes: Mapping[Target, Outcome]) -> SourceInfo:
        """A pattern may match nothing for some targets, so long as it matches for one."""
        found = {target: o.source_info for target, o in outcomes.items() if o.source_info}
        if len(found) < len(outcomes) or not any(info.entries for info in found.values()):
            # A source that does not compile is reported ahead of a pattern that matches nothing.
            for outcome in sorted(outcomes.values(), key=lambda o: o.source_info is not None):
                for message in outcome.rejected.values():
                    raise CompileError(f"{self._recipe.path}: kernels.{table}: {message}")
        return SourceInfo.merge(found)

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
    used = (found.outcome for entry, found in done.items() if entry in found.outcome.functions)
    modules = {id(outcome): outcome.module for outcome in used}.values()
    return len(modules) > 1 and any(module and module.stateful for module in modules)


def _crash_error(job: Job, crash: CrashError) -> CompileError:
    unit = job.unit
    what = job.entries[0] if len(job.entries) == 1 else f"{len(job.entries) or 'its'} kernels"
    macros = f" with {describe(unit.constants)}" if unit.constants else ""
    return CompileError(
        f"{unit.program.source}: the compiler crashed twice on {what}{macros} for {unit.target}: "
        f"{crash}.\nIf memory ran out, lower -j. Otherwise exclude that candidate with `where`."
    )
