"""Turns captured kernels into ordinary jobs, each with its description as its one source file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kbundle.compiler.jobs import CrashError, Job, Unit
from kbundle.compiler.pool import Workers
from kbundle.compiler.runner import EntryResult, Runner
from kbundle.compiler.source_files import SourceFiles
from kbundle.compiler.sources import Sources
from kbundle.model.encoding import compact, digest
from kbundle.model.errors import CompileError
from kbundle.model.kernel_source import KernelSource
from kbundle.model.recipe import Program
from kbundle.model.specializations import Specialization
from kbundle.model.targets import Target
from kbundle.system.progress import Progress

_PLACE = re.compile(r"<captured ([^>]+)>\"?:(\d+)")
"""How a worker, which knows no paths, names a line of a definition."""


@dataclass(frozen=True)
class CapturedJob:
    source: KernelSource
    specialization: Specialization
    target: Target


def compile_captured(
    jobs: Sequence[CapturedJob], workers: Workers, progress: Progress | None = None
) -> list[EntryResult]:
    """A result for each job. Its one entry, compiled or rejected, is the kernel's name."""
    paths = [_path(job) for job in jobs]
    files = {path: _contents(job) for path, job in dict(zip(paths, jobs, strict=True)).items()}
    runner = Runner(Sources(SourceFiles.in_memory(files)), workers, progress, _crash_error)
    ordinary = [
        Job(Unit(Program(path, "", "captured"), {}, job.target), (job.specialization.kernel,))
        for path, job in zip(paths, jobs, strict=True)
    ]
    results = runner.results("Compiling", ordinary)
    return [_with_places(result, job.source) for result, job in zip(results, jobs, strict=True)]


def _path(job: CapturedJob) -> str:
    name = re.sub(r"[^\w.]", "_", job.specialization.kernel, flags=re.ASCII)[-100:]
    return f"{name}-{digest([job.source.digest, job.specialization.key])}.json"


def _contents(job: CapturedJob) -> bytes:
    return compact([job.source.definitions, job.specialization.to_json()])


def _with_places(result: EntryResult, source: KernelSource) -> EntryResult:
    def located(match: re.Match[str]) -> str:
        file, line = source.places.get(match[1], (match[1], 1))
        return f"{file}:{line + int(match[2]) - 1}"

    rejected = {entry: _PLACE.sub(located, text) for entry, text in result.outcome.rejected.items()}
    return replace(result, outcome=replace(result.outcome, rejected=rejected))


def _crash_error(job: Job, crash: CrashError) -> CompileError:
    return CompileError(
        f"The compiler crashed twice on {job.entries[0]} for {job.unit.target}: {crash}.\n"
        "If memory ran out, lower -j. Otherwise add that kernel to `capture.skip`."
    )
