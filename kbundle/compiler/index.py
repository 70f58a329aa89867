"""Finds which kernels a recipe's sources hold, and where each candidate's code is.

`Index` asks the compilers. Ready code uses `ReadyIndex`, which reads the files instead.
"""

import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from kbundle.binaries import elf, fatbin
from kbundle.compiler.jobs import Job, Outcome, Unit
from kbundle.compiler.languages import LANGUAGES
from kbundle.compiler.python import installed
from kbundle.compiler.python.imports import files_of
from kbundle.compiler.sources import Sources
from kbundle.model.candidates import Value
from kbundle.model.errors import CompileError, RecipeError
from kbundle.model.recipe import KernelSpec, ParsedRecipe, Program
from kbundle.model.source_info import SourceInfo
from kbundle.model.targets import Target

PATH_FIX = "Correct the path, which starts from the recipe's folder."

Run = Callable[[str, list[Job]], list[Outcome]]
"""A function that runs jobs under a progress title, and returns the outcome of each."""


@dataclass
class DescribedSources:
    info: dict[str, SourceInfo] = field(default_factory=dict)
    """What was learnt of each kernel table's source, by the table's name."""
    outcomes: list[tuple[Unit, Outcome]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Index:
    def __init__(self, recipe: ParsedRecipe, sources: Sources, run: Run) -> None:
        self._recipe, self.sources, self._run = recipe, sources, run
        self._tables = {n: t for n, t in recipe.source_dependent.items() if self.takes(t.program)}

    @staticmethod
    def takes(program: Program) -> bool:
        return not LANGUAGES[program.language].ready

    def describe(self, described: DescribedSources) -> None:
        """Add to `described` what the compilers say of each table that depends on its source.

        `#if __CUDA_ARCH__` can hide a kernel from a pattern, so a pattern is read for every target.
        """
        for name, program in self._recipe.programs.items():
            if self.takes(program) and (problem := self._source_problem(program)):
                raise RecipeError(
                    f"{self._recipe.path}: kernels.{name}.source: {problem[0]}", problem[1]
                )
        jobs = {}
        for name, table in self._tables.items():
            for target in table.targets if table.program.is_pattern else table.targets[-1:]:
                unit, entry = Unit.of(table, table.first_params, target)
                jobs[name, target] = Job(unit, (entry,), describe=True)
        outcomes = dict(zip(jobs, self._run("Reading", list(jobs.values())), strict=True))
        for name in self._tables:
            own = {target: found for (table, target), found in outcomes.items() if table == name}
            described.info[name] = self._source_info(name, own)
        described.outcomes += [(jobs[key].unit, outcome) for key, outcome in outcomes.items()]

    def place(
        self, spec: KernelSpec, params: Mapping[str, Value], target: Target
    ) -> tuple[Unit, str] | None:
        return Unit.of(spec, params, target)

    def finished(self, unit: Unit) -> Outcome | None:
        """Return the outcome of a unit from `place` if it needs no compiler, and otherwise None."""
        return None

    @staticmethod
    def inputs(sources: Sources, unit: Unit, outcome: Outcome) -> Iterator[str]:
        """Yield the paths that an outcome depends on, except the machine's system headers."""
        language, own = unit.program.language, files_of(unit.program.source, [installed.ROOT])
        for path in (*outcome.reads, *(p for p in own if p in outcome.system_reads)):
            # A missing folder stands for every path that was tried inside it.
            while (parent := posixpath.dirname(path)) and not sources.look(language, parent):
                if parent.startswith("<"):
                    break
                path = parent
            yield path

    @staticmethod
    def fingerprint(sources: Sources, path: str, specs: Sequence[KernelSpec]) -> str:
        """Return a digest of the input at `path`, or "" if nothing is there.

        `specs` are the kernels that have this path as their source.
        """
        found = sources.look("triton" if path.startswith(installed.ROOT) else "cuda", path)
        return found.fingerprint if found else ""

    def _source_problem(self, program: Program) -> tuple[str, str] | None:
        """Return a cause and a fix if the source cannot go to a compiler, and otherwise None."""
        source = program.source
        found = self.sources.look(program.language, source)
        if not self.sources.exists(program):
            fix = PATH_FIX
            if found or self.sources.ready.paths(source):
                fix = 'For a folder of ready code, write a glob such as "cubins/*.cubin".'
            return f"there is no file {source}.", fix
        data = (found and found.data) or b""
        if elf.is_host_code(data):
            return f"{source} is host code.", elf.EXTRACT
        if data.startswith((elf.MAGIC, fatbin.MAGIC)):
            return f"{source} is machine code.", 'Set language = "cubin".'
        return None

    def _source_info(self, table: str, outcomes: Mapping[Target, Outcome]) -> SourceInfo:
        """Merge what was read for each target. A pattern must match for at least one target."""
        found = {target: o.source_info for target, o in outcomes.items() if o.source_info}
        if len(found) < len(outcomes) or not any(info.entries for info in found.values()):
            # A source that does not compile is reported ahead of a pattern that matches nothing.
            for outcome in sorted(outcomes.values(), key=lambda o: o.source_info is not None):
                for message in outcome.rejected.values():
                    raise CompileError(
                        f"{self._recipe.path}: kernels.{table}: {message}\n",
                        f"Correct {self._tables[table].program.source} or this table.",
                    )
        return SourceInfo.merge(found)
