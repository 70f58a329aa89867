"""`build`: compiles every candidate into the all-candidates bundle."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path

from kbundle.bundle.writer import write_bundle
from kbundle.compiler.pool import Workers, usable_cores
from kbundle.model.recipe import ParsedRecipe
from kbundle.model.targets import Target
from kbundle.pipeline.last_build import LastBuild
from kbundle.pipeline.project import Project
from kbundle.providers.provider import Built, Provider, Rejection, Task
from kbundle.system.files import replacing
from kbundle.system.progress import SILENT, Progress


@dataclass(frozen=True)
class BuildReport:
    """Counts are of candidates for each target. A rejection counts as compiled, or as cached."""

    candidates: int
    compiled: int
    cached: int
    failed: list[Rejection]
    targets: list[Target]
    cubin_bytes: int
    bundle: Path | None
    notes: list[str]
    error: str | None = None
    ready: int = 0
    """Those that came as machine code, and so are neither compiled nor cached."""


@dataclass
class Build:
    """A build that providers are added to, each once."""

    recipe: ParsedRecipe
    task: Task
    strict: bool
    _parts: list[Built] = field(default_factory=list)
    _confirmed: tuple[Provider, BuildReport] | None = None
    """The only provider so far, if the last build was left as it is."""

    def add(self, providers: Iterable[Provider]) -> BuildReport:
        """Write the bundle of all that has been added, and report on that."""
        new = list(providers)
        if len(new) == 1 and not (self._parts or self._confirmed):
            self._confirmed = self._confirm(new[0])
            new = [] if self._confirmed else new
        if self._confirmed:
            if not new:
                return self._confirmed[1]
            new, self._confirmed = [self._confirmed[0], *new], None
        added = [provider.build(self.task) for provider in new]
        self._parts = parts = [*self._parts, *added]
        report = self._report(parts)
        if added and not report.error:
            with replacing(self.recipe.build_path) as file:
                contents = reduce(operator.or_, (part.contents for part in parts))
                write_bundle(file, contents, usable_cores())
            if report.ready and len(parts) == 1 and not self.task.targets:
                last = LastBuild(report.ready, report.cubin_bytes, tuple(report.notes))
                last.save(self.recipe.build_path)
        return report

    def _confirm(self, provider: Provider) -> tuple[Provider, BuildReport] | None:
        if self.task.targets or not (last := LastBuild.of(self.recipe.build_path)):
            return None
        if not (part := provider.confirm_build(self.task)):
            return None
        report = self._report([replace(part, ready=last.ready, notes={*last.notes, *part.notes})])
        return provider, replace(report, cubin_bytes=last.cubin_bytes)

    def _report(self, parts: list[Built]) -> BuildReport:
        failed = [rejection for part in parts for rejection in part.failed]
        error = next((part.error for part in parts if part.error), None)
        if failed and self.strict:
            error = error or (
                f"The compiler rejected {len(failed)} of the candidates, which --strict forbids.\n"
                "Fix the source, or rule them out with `where`."
            )
        return BuildReport(
            candidates=sum(part.compiled + part.cached + part.ready for part in parts),
            compiled=sum(part.compiled for part in parts),
            cached=sum(part.cached for part in parts),
            failed=failed,
            targets=list(self.task.targets or self.recipe.targets),
            cubin_bytes=sum(len(m.image) for part in parts for m in part.contents.modules),
            bundle=self.recipe.build_path if parts and not error else None,
            notes=sorted(note for part in parts for note in part.notes),
            error=error,
            ready=sum(part.ready for part in parts),
        )


def build(
    recipe: ParsedRecipe,
    *,
    targets: Sequence[Target] = (),
    strict: bool = False,
    workers: Workers,
    progress: Progress = SILENT,
) -> BuildReport:
    building = Build(recipe, Task(workers, progress, sorted(set(targets))), strict)
    return building.add(Project(recipe).providers)
