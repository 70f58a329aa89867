"""`prune`: writes the bundle of just the candidates that are needed."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import zstandard

import kbundle
from kbundle.bundle.format import MAGIC, Origin
from kbundle.bundle.reader import Bundle
from kbundle.bundle.writer import Contents, write_bundle
from kbundle.compiler.pool import Workers, usable_cores
from kbundle.model.errors import BundleError, StaleError, UsageError, listing
from kbundle.model.recipe import ParsedRecipe
from kbundle.model.warning import warning
from kbundle.pipeline import gates, miss_logs
from kbundle.pipeline.project import Project
from kbundle.pipeline.selection import select
from kbundle.providers.provider import BucketName, Saving, Selection, Task
from kbundle.system.files import write_file
from kbundle.system.progress import SILENT, Progress


@dataclass(frozen=True)
class PruneReport:
    bundle: Path
    candidates: int
    built: int
    modules: int
    bytes: int
    cubin_bytes: int
    untuned: list[BucketName]
    stale: list[BucketName]
    notes: list[str]
    error: str | None = None
    """Set when a gate failed, in which case nothing was written."""
    builds: int = 0
    """Those that ship whole, such as nvcc's."""
    build_bytes: int = 0
    savings: Sequence[Saving] = ()


def prune(
    recipe: ParsedRecipe,
    *,
    traces: Sequence[Path] = (),
    output: Path | None = None,
    require_tuned: bool = False,
    skip_unservable: bool = False,
    workers: Workers,
    progress: Progress = SILENT,
) -> PruneReport:
    output = output or recipe.output
    previous = _previous(recipe, output)
    project = Project.built(recipe)
    selection = select(project, traces, skip_unservable=skip_unservable)
    parts = [provider.prune(selection, Task(workers, progress)) for provider in project.providers]
    tools = {"kbundle": kbundle.__version__, "zstd": ".".join(map(str, zstandard.ZSTD_VERSION))}
    selection.notes.update(selection.stale_line_warnings())
    origin = Origin(tools, inputs=miss_logs.origin_inputs(selection.listed_requests))
    contents = Contents(recipe.name, True, origin)
    for part in parts:
        contents |= part.contents
    if not (contents.variants or any(build.files for build in contents.builds)):
        raise StaleError(
            f"{recipe.path}: nothing was launched and nothing is kept.",
            "Add a workload and run `kbundle replay`, or set `keep` on a kernel.",
        )
    size = write_bundle(file := io.BytesIO(), contents, usable_cores())
    untuned = sorted((name for part in parts for name in part.untuned), key=str)
    stale = [name for part in parts for name in part.stale]
    error = gates.size_verdict(recipe, Bundle(file.getvalue()), previous)
    if require_tuned:
        error = error or gates.tuning_verdict(untuned, stale)
    if not error:
        write_file(output, file.getvalue())
    return PruneReport(
        bundle=output,
        candidates=len(contents.variants),
        built=contents.built,
        modules=len(contents.modules),
        bytes=size,
        cubin_bytes=sum(len(module.image) for module in contents.modules),
        untuned=untuned,
        stale=stale,
        notes=[*_notes(project, selection), *(note for part in parts for note in part.notes)],
        error=error,
        builds=sum(bool(build.files) for build in contents.builds),
        build_bytes=sum(file.size for build in contents.builds for file in build.files),
        savings=[saving for part in parts for saving in part.savings],
    )


def _previous(recipe: ParsedRecipe, output: Path) -> Bundle | None:
    if not output.exists():
        return None
    if output.resolve() == recipe.build_path.resolve():
        raise UsageError(f"{output} is the build that is being pruned.", "Choose another output.")
    try:
        return Bundle(output)
    except BundleError:
        if output.is_file():
            with output.open("rb") as file:
                if MAGIC.startswith(file.read(len(MAGIC))):
                    return None
    raise UsageError(
        f"{output} exists and is not a bundle.", "Remove it, or choose another output."
    )


def _notes(project: Project, selection: Selection) -> Iterator[str]:
    yield from sorted(selection.notes)
    if zeros := sorted({t.workload for t in selection.traces.values() if t.readback == "zeros"}):
        yield warning("read-zeros", f"Workload {listing(zeros)} read zeros in place of results.")
    if ignored := sorted({result.kernel for result in project.tuning.rebucketed}):
        yield warning(
            "winners-unused",
            f"tuning.json has winners of {listing(ignored)} under another `tune_by`. They are not "
            "used: run `kbundle tune`, and drop them with `kbundle tune --clean`.",
        )
