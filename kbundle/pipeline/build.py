"""`build`: compiles every candidate into the all-candidates bundle."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path

from kbundle.bundle.writer import write_bundle
from kbundle.compiler.pool import Workers, usable_cores
from kbundle.model.recipe import ParsedRecipe
from kbundle.model.targets import Target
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

    def add(self, providers: Iterable[Provider]) -> BuildReport:
        """Write the bundle of all that has been added, and report on that."""
        added = [provider.build(self.task) for provider in providers]
        self._parts = parts = [*self._parts, *added]
        failed = [rejection for part in parts for rejection in part.failed]
        error = next((part.error for part in parts if part.error), None)
        if failed and self.strict:
            error = error or (
                f"The compiler rejected {len(failed)} of the candidates, which --strict forbids.\n"
                "Fix the source, or rule them out with `where`."
            )
        if added and not error:
            with replacing(self.recipe.build_path) as file:
                contents = reduce(operator.or_, (part.contents for part in parts))
                write_bundle(file, contents, usable_cores())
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
