"""`check`: the coverage gate. It needs only the recipe's workloads and the shipped bundle."""

import hashlib
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from kbundle.bundle.reader import Bundle
from kbundle.model.errors import StaleError, listing
from kbundle.model.recipe import ParsedRecipe
from kbundle.model.warning import split_warning, warning
from kbundle.pipeline import empty_runs, miss_logs, remarks, workloads
from kbundle.pipeline.command_flags import NO_FLAGS, CommandFlags
from kbundle.pipeline.gates import size_verdict
from kbundle.pipeline.project import Project
from kbundle.pipeline.running import Run
from kbundle.recording.journal import of_kind
from kbundle.system.progress import SILENT, Progress

_EXTRA_MEMORY = 384 << 20
"""A real GPU never has exactly the replay's memory. This much more rounds to the same GiB."""


@dataclass(frozen=True, order=True)
class Finding:
    file: str
    line: int
    kernel: str
    workload: str
    device: str
    message: str
    cause: str
    """The message without its fix."""
    caller_file: str = ""
    """If `file` is a library's, the test or other file of the user's that called into it."""
    caller_line: int = 0


@dataclass(frozen=True)
class CheckReport:
    bundle: Path
    runs: int
    launches: int
    misses: list[Finding]
    changed: list[Finding]
    """Calls that the bundle serves, but not with the candidate that the recipe would choose."""
    error: str | None = None
    approximate: list[Finding] = field(default_factory=list)
    """Calls that get code which assumes less than it could."""
    notes: list[str] = field(default_factory=list)
    traced: list[Finding] = field(default_factory=list)
    """Calls that production would trace, although the recipe ships host code."""
    discarded: list[str] = field(default_factory=list)
    """The files whose changes were thrown away, as a dry run's writes are."""
    builds: int = 0
    """How many times the workloads were served a build that ships whole, such as nvcc's."""


def check(
    recipe: ParsedRecipe,
    *,
    names: Sequence[str] = (),
    command: Sequence[str] = (),
    on_device: bool = False,
    writes: Sequence[str] = (),
    tolerate: Sequence[str] = (),
    flags: CommandFlags = NO_FLAGS,
    fresh: bool = False,
    host_code: bool = False,
    retraces: bool = True,
    progress: Progress = SILENT,
) -> CheckReport:
    """Run the workloads against the shipped bundle, and report every call that it misses.

    `host_code` is the consent to run the bundle's host code. With `retraces`, a workload that ran
    some is run once more and makes its own, so that the two can be compared.
    """
    chosen = workloads.select(recipe, names, command, "check", writes, tolerate, flags)
    if not recipe.output.exists():
        raise StaleError(f"{recipe.output} does not exist.", "Run `kbundle ship` first.")
    (bundle := Bundle(recipe.output)).verify()
    project = Project.built(recipe, bundle)
    # Without consent, a workload makes the host code that production would take from the bundle.
    makes_its_own = bool(recipe.capture and recipe.capture.host_code and not host_code)
    like_production = partial(_run_like_production, host_code=host_code, retraces=retraces)
    how: workloads.How = operator.call if makes_its_own else like_production
    if recipe.capture:
        how = partial(_run_with_other_memory, how)
    runs = list(workloads.run_all(project, chosen, "check", on_device, progress, how))
    empty = [run for run in runs if _may_be_empty(run, runs, bundle)]
    problems = [str(run.failure) for run in runs if run.failure and run not in empty]
    misses, changed, inexact = (_findings(k, runs) for k in ("miss", "changed", "approximate"))
    sized = [run.workload.name for run in runs if run.follows_memory]
    problems += map(_follows_memory, dict.fromkeys(sized))
    if misses or changed:
        what = "this command" if command else "its workloads"
        fix = "Add those calls to a workload, and run" if command else "Run"
        fix = "Set that size, and run" if sized else fix
        problems.append(
            f"{recipe.output.name} does not cover {what} (misses: {len(misses)}, changed "
            f"choices: {len(changed)}). {fix} `kbundle ship`."
        )
    problems += (
        text for provider in project.providers for text in provider.unmet_requirements(bundle)
    )
    problems += filter(None, [size_verdict(recipe, bundle, None)])
    logs = miss_logs.read_listed(recipe)
    problems += filter(None, [miss_logs.why_not_shipped(recipe, logs, bundle)])
    staleness = [text for p in project.providers for text in p.staleness(bundle, insist=fresh)]
    staleness += _wrong_pins(recipe.output, runs)
    staleness += (warning("miss-log-unread", str(error)) for error in logs.errors)
    launches = sum(count for run in runs for entry, count in run.entries if entry["kind"] == "use")
    if fresh:
        problems += (split_warning(text)[1] for text in staleness)
    error, notes = "\n".join(problems) or None, [] if fresh else staleness
    entries = [entry for run in runs for entry in run.entries]
    notes += [*remarks.denials(entries), *logs.warnings, *map(empty_runs.warning_of, empty)]
    notes += (note for p in project.providers for note in p.notes(entries, is_whole=False))
    notes += dict.fromkeys(_needs_compilers(run) for run in runs if run.compilers)
    notes += workloads.unused_tolerate_warnings(runs)
    found = misses, changed, error, inexact, notes, _findings("traced", runs)
    discarded = remarks.discarded(entries, recipe.folder)
    builds = sum(count for entry, count in entries if entry["kind"] == "prebuilt")
    return CheckReport(recipe.output, len(runs), launches, *found, discarded, builds)


def _may_be_empty(run: Run, runs: Sequence[Run], bundle: Bundle) -> bool:
    """Whether the run launched nothing, and that is only worth a warning."""
    return (
        run.launched_nothing
        and empty_runs.has_working_peer(run, runs)
        and not empty_runs.launched_when_shipped(run, bundle)
    )


def _run_with_other_memory(how: workloads.How, run: Callable[..., Run]) -> Run:
    """Run a workload on GPUs with a little more memory, and find out if that causes its misses."""
    other = how(partial(run, extra_memory=_EXTRA_MEMORY))
    # A command was never replayed, so its misses need no further explanation.
    if other.device and not other.workload.from_command and (misses := _findings("miss", [other])):
        same = how(run)
        fewer = not same.failure and len(_findings("miss", [same])) < len(misses)
        return replace(other, follows_memory=fewer)
    return other


def _follows_memory(workload: str) -> str:
    return (
        f"Workload {workload} compiles a size that it takes from the GPU's memory, so it would "
        "miss on a real GPU. Give the program that size, here and in production. For a model "
        "with linear attention in SGLang, the flag is --max-mamba-cache-size."
    )


def _run_like_production(run: Callable[..., Run], *, host_code: bool, retraces: bool) -> Run:
    """Run a workload as production would, with no compiler, unless it turns out to need one."""
    whole = run(host_code=host_code, has_compilers=False)
    if whole.failure and whole.device:
        # A library may fail as it looks for its toolkit, before it has run any compiler.
        asked, whole = whole.compilers or ["a compiler"], run(host_code=host_code)
        whole = replace(whole, compilers=() if whole.failure else asked)
    if retraces and not whole.failure and any(of_kind("loaded", whole.entries)):
        again = run(host_code=False)
        changed = ((entry, 0) for entry in of_kind("changed", again.entries))
        whole = replace(whole, entries=[*whole.entries, *changed], failure=again.failure)
    return whole


def _needs_compilers(run: Run) -> str:
    return warning(
        "needs-compiler",
        f"Workload {run.workload.name} fails without {listing(run.compilers)}, so it was checked "
        "with this machine's compilers. Production needs them too.",
    )


def _findings(kind: str, runs: list[Run]) -> list[Finding]:
    entries = ((run.workload.name, entry) for run in runs for entry in of_kind(kind, run.entries))
    return sorted({Finding(workload=name, **entry["finding"]) for name, entry in entries})


def _wrong_pins(bundle: Path, runs: list[Run]) -> Iterator[str]:
    pins = {(pin["place"], pin["sha256"]) for run in runs for pin in of_kind("pin", run.entries)}
    actual = hashlib.sha256(bundle.read_bytes()).hexdigest() if pins else ""
    for place, pinned in sorted(pins):
        if pinned.lower() != actual:
            text = f"{place} pins another bundle than {bundle.name}, and will fail. Pin {actual}."
            yield warning("wrong-pin", text)
