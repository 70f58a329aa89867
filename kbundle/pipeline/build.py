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
from kbundle.pipeline.last_build import LastBuild, contents_digest
from kbundle.pipeline.project import Project
from kbundle.providers.provider import Built, Provider, Rejection, Task
from kbundle.system.files import replacing
from kbundle.system.progress import SILENT, Progress


@dataclass(frozen=True)
class BuildReport:
    """What a build made. A candidate counts once for each target, even if it was rejected."""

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
    """The candidates that came as machine code, and so are neither compiled nor cached."""


@dataclass
class Build:
    """A build that providers are added to, each once."""

    recipe: ParsedRecipe
    task: Task
    strict: bool
    _parts: dict[Provider, Built] = field(default_factory=dict)
    _confirmed: tuple[Provider, LastBuild] | None = None
    """The provider whose part is unchanged since the last build. Its machine code is not read."""

    def add(self, providers: Iterable[Provider]) -> BuildReport:
        """Write the bundle of all that has been added, and report on that."""
        added = {p: self._confirm(p) or p.build(self.task) for p in providers}
        self._parts |= added
        if self._confirmed:
            owner, last = self._confirmed
            part = self._parts[owner]
            if self._digests_without(owner) <= last.others:
                report = self._report([*self._parts.values()])
                unread = last.cubin_bytes - _cubin_bytes(part)
                return replace(report, cubin_bytes=report.cubin_bytes + unread)
            # What confirming compiled is in the cache by now, and was still compiled by this build.
            whole = owner.build(self.task)
            self._parts[owner] = replace(whole, compiled=part.compiled, cached=part.cached)
            self._confirmed = None
        report = self._report([*self._parts.values()])
        if added and not report.error:
            self._write()
        return report

    def _confirm(self, provider: Provider) -> Built | None:
        last = LastBuild.of(self.recipe, self.task.targets)
        if not (last and (part := provider.confirm_build(self.task))):
            return None
        self._confirmed = provider, last
        failed = {(item.hash, item.target): item for item in (*last.failed, *part.failed)}
        notes = {*last.notes, *part.notes}
        return replace(part, ready=last.ready, notes=notes, failed=[*failed.values()])

    def _digests_without(self, owner: Provider) -> frozenset[str]:
        others = (part for provider, part in self._parts.items() if provider is not owner)
        return frozenset(contents_digest(part.contents) for part in others)

    def _write(self) -> None:
        with replacing(self.recipe.build_path) as file:
            contents = reduce(operator.or_, (part.contents for part in self._parts.values()))
            write_bundle(file, contents, usable_cores())
        for owner, part in self._parts.items():
            if part.ready:
                own = part.ready, _cubin_bytes(part), frozenset(part.notes), tuple(part.failed)
                LastBuild(*own, self._digests_without(owner)).save(self.recipe, self.task.targets)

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
            cubin_bytes=sum(map(_cubin_bytes, parts)),
            bundle=self.recipe.build_path if parts and not error else None,
            notes=sorted(note for part in parts for note in part.notes),
            error=error,
            ready=sum(part.ready for part in parts),
        )


def _cubin_bytes(part: Built) -> int:
    return sum(len(module.image) for module in part.contents.modules)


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
