"""Turns specializations into ordinary jobs, each with its description as its one source file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from kbundle.compiler.jobs import CrashError, Job, Outcome, Unit
from kbundle.compiler.languages import BACKENDS
from kbundle.compiler.pool import Workers
from kbundle.compiler.runner import Runner
from kbundle.compiler.source_files import SourceFiles
from kbundle.compiler.sources import Sources
from kbundle.hooks.table import JITS
from kbundle.model.captured import answers_alike
from kbundle.model.cards import attributes_of
from kbundle.model.code import Variant
from kbundle.model.devices import Profile
from kbundle.model.encoding import NewerError, compact, digest
from kbundle.model.errors import CompileError
from kbundle.model.recipe import Program
from kbundle.model.specializations import Specialization
from kbundle.providers.captured.backend import JitBackend
from kbundle.system.progress import SILENT, Progress
from kbundle.system.versions import installed_version, require_version

_PLACE = re.compile(r"<captured ([^>]+)>\"?:(\d+)")
"""How a worker, which knows no paths, names a line of a definition."""


@dataclass(frozen=True)
class Compiled:
    wanted: Specialization
    outcome: Outcome
    cached: bool

    @property
    def call(self) -> Specialization:
        """As a call asks for it, not knowing what it asks of the device."""
        return replace(self.wanted, asked={}) if self.wanted.asked else self.wanted

    def variant(self, ordinal: int = 0, module: int = 0) -> Variant | None:
        """None if it was rejected."""
        if (function := self.outcome.functions.get((wanted := self.wanted).kernel)) is None:
            return None
        code = wanted.target, function, module, (), wanted, self.outcome.metadata
        return Variant(wanted.candidate, ordinal, *code)

    @property
    def rejection(self) -> str | None:
        def located(match: re.Match[str]) -> str:
            file, line = self.wanted.definitions.places.get(match[1], (match[1], 1))
            return f"{file}:{line + int(match[2]) - 1}"

        message = self.outcome.rejected.get(self.wanted.kernel)
        return None if message is None else _PLACE.sub(located, message)


@cache
def backend_of(jit: str) -> JitBackend:
    """Raises NewerError for a JIT that a later release added."""
    if jit not in JITS or JITS[jit].compiles_with:
        raise NewerError(f"this kbundle compiles for no JIT named {jit!r}")
    found = installed_version(*JITS[jit].distributions)
    require_version("A captured kernel", jit, found, JITS[jit].oldest, extra=jit)
    backend = BACKENDS[_language(jit)]
    assert isinstance(backend, JitBackend)
    return backend


def compile_for(
    calls: Sequence[tuple[Specialization, Profile]], workers: Workers, progress: Progress = SILENT
) -> list[Compiled]:
    """A kernel that asks about the device is compiled again, until it gets this one's answers."""
    results, pending = {}, dict(enumerate(wanted for wanted, _ in calls))
    while pending:
        done, pending = (
            zip(pending, compile_all([*pending.values()], workers, progress), strict=True),
            {},
        )
        for number, result in done:
            given, asked, device = result.wanted, result.outcome.asked, calls[number][1]
            results[number] = (
                replace(result, wanted=replace(given, asked=asked)) if asked else result
            )
            if not answers_alike(results[number].wanted, device):
                answers = {name: attributes_of(device)[name] for name in (*given.asked, *asked)}
                pending[number] = replace(given, asked=answers)
    return list(results.values())


def compile_all(
    wanted: Sequence[Specialization], workers: Workers, progress: Progress = SILENT
) -> list[Compiled]:
    paths = {item: _path(item) for item in wanted}
    files = {path: compact([s.definitions.payload, s.to_json()]) for s, path in paths.items()}
    runner = Runner(Sources(SourceFiles.in_memory(files)), workers, progress, _crash_error)
    units = (Unit(Program(paths[s], "", _language(s.jit)), {}, s.target) for s in wanted)
    jobs = [Job(unit, (item.kernel,)) for unit, item in zip(units, wanted, strict=True)]
    results = runner.results("Compiling", jobs)
    return [Compiled(s, done.outcome, done.cached) for s, done in zip(wanted, results, strict=True)]


def _language(jit: str) -> str:
    return f"kbundle.jits.{jit}.backend:BACKEND"


def _path(wanted: Specialization) -> str:
    name = re.sub(r"[^\w.]", "_", wanted.kernel, flags=re.ASCII)[-100:]
    return f"{name}-{digest(wanted.code_key)}.json"


def _crash_error(job: Job, crash: CrashError) -> CompileError:
    return CompileError(
        f"The compiler crashed twice on {job.entries[0]} for {job.unit.target}: {crash}.\n",
        "If memory ran out, lower -j. Otherwise add that kernel to `capture.skip`.",
    )
