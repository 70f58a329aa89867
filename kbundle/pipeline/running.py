"""Runs one workload under the recorder, and collects what its processes journalled."""

import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from kbundle.isolation import starting
from kbundle.isolation.level import Level
from kbundle.isolation.places import existing
from kbundle.model.devices import Profile
from kbundle.model.errors import WorkloadError, in_full
from kbundle.model.recipe import RecipeBase, Workload
from kbundle.pipeline import driving, readiness, refusals, remarks
from kbundle.pipeline.command_flags import advising_flags
from kbundle.pipeline.following import Follower, RunFailedError
from kbundle.pipeline.project import Project
from kbundle.recording.journal import Entries, read_journals
from kbundle.recording.session import Mode, Session
from kbundle.system.processes import ProcessGroup
from kbundle.system.progress import Progress
from kbundle.toolkit import hiding


@dataclass(frozen=True)
class Run:
    workload: Workload
    device: Profile | None
    entries: Entries
    failure: WorkloadError | None
    compilers: Sequence[str] = ()
    """The compilers that the workload tried to run, if it was denied them and failed."""
    launched_nothing: bool = False
    """Whether `failure` says only that the workload launched nothing."""
    follows_memory: bool = False
    """Whether some of its misses go away when the GPU has exactly the replay's memory."""


def run(
    project: Project,
    workload: Workload,
    mode: Mode,
    device: Profile | None,
    progress: Progress,
    *,
    round: int = 0,
    host_code: bool = False,
    has_compilers: bool = True,
    extra_memory: int = 0,
    scouts: bool = False,
    tuning: dict[str, Any] | None = None,
    supervise: Callable[[Path], float | None] = lambda _: 0,
) -> Run:
    """Run a workload once: as a dry run for `device`, or on the real GPUs if that is None.

    `supervise` is called often with the journals' folder, and once more at the end. It
    returns the seconds to add to the workload's timeout, or None to stop the workload.
    """
    # `tune` takes a command too, but none of the flags that stand for a workload's keys.
    recipe, advises_flags = project.recipe, workload.from_command and mode != "tune"
    if workload.ready:
        readiness.require_free_port(workload.name, workload.ready)
    with ProcessGroup() as group:
        session = Session(
            mode=mode,
            folder=str(group.scratch),
            bundle=str(recipe.output if mode == "check" else recipe.build_path),
            name=recipe.name,
            root=str(recipe.folder),
            recipe=os.path.realpath(recipe.path),
            outputs=[os.path.abspath(path) for path in (recipe.output, recipe.build_path)],
            providers={provider.name: provider.describe() for provider in project.providers},
            device=device.to_dry_run_json() if device else None,
            zeros=workload.zeros,
            gpus=workload.gpus,
            extra_memory=extra_memory,
            round=round,
            host_code=host_code,
            has_compilers=has_compilers or not device,
            scouts=scouts,
            tuning=tuning,
        )
        path = f"{os.path.dirname(sys.executable)}:{os.environ.get('PATH', os.defpath)}"
        environment = {**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1", **workload.env}
        plain, levels = dict(environment), list[Level]()
        failed: RunFailedError | None = None
        with ExitStack() as stack:
            if not session.has_compilers:
                environment |= hiding.hidden(group.scratch, environment)
            for provider in project.providers:
                surrounding = provider.surrounding(workload, session, environment)
                environment = stack.enter_context(surrounding)
            paths = [located(path, recipe.folder) for path in workload.writes] if device else ["/"]
            writes = stack.enter_context(existing(paths))
            environment |= session.publish()
            poll = partial(supervise, group.scratch)
            follower = Follower(group, workload, progress, poll, advises_flags=advises_flags)
            stack.callback(follower.close)
            start = partial(_start, stack, levels, recipe, workload, writes)

            def start_drive() -> subprocess.Popen[bytes]:
                """Start `drive` in a process group and overlay of its own, and unrecorded."""
                variables = driving.environment(workload.ready, plain)
                return start(stack.enter_context(ProcessGroup()), workload.drive, variables)

            try:
                child = follower.add(start(group, workload.run, environment))
                if workload.ready:
                    driving.serve(follower, child, start_drive)
                else:
                    follower.finish(child)
            except RunFailedError as error:
                failed = error
        supervise(group.scratch)
        entries = list(read_journals(group.scratch))
        for level in levels:
            entries += (({"kind": "discarded", "text": str(path)}, 1) for path in level.discarded)
            entries += (({"kind": "denied", "text": text}, 1) for text in level.denials())
        asked = hiding.asked_for(group.scratch) if failed else []
        for provider in project.providers:
            if not failed and (trouble := provider.trouble(group.scratch)):
                cause, _, fix = trouble.rpartition(". ")
                failed = RunFailedError(f"{cause}.", fix)
    finished = _judged(project, Run(workload, device, entries, None, asked), failed, levels[0])
    return _with_flag_advice(finished) if advises_flags else finished


def _judged(project: Project, run: Run, failed: RunFailedError | None, level: Level) -> Run:
    """Add a failure to a run that crashed, launched nothing or caught a refusal."""
    workload, entries, recipe = run.workload, run.entries, project.recipe
    on = f" on {run.device.id}" if run.device else ""
    subject = f"Workload {workload.name}{on} (`{shlex.join(workload.run)}`)"
    if failed:
        more = [*level.explain(failed.cause), *remarks.causes(failed.cause, entries, recipe.folder)]
        # The program's last words need not end a sentence, so the usual fix gets its own line.
        end = "\n" if more or not failed.fix else ""
        cause = "\n".join([f"{subject} {failed.cause}", *more]) + end
        fix = failed.fix or "Correct that and run it again. The workload's whole output is above."
        return replace(run, failure=WorkloadError(cause, fix))
    caught = refusals.verdict(workload, entries)
    if not any(entry["kind"] in ("use", "miss", "prebuilt") for entry, _ in entries):
        how = project.providers[0].how_to_launch.format(bundle=recipe.output.name)
        fix = f"It must {how}, in a process that inherits its environment."
        left = "".join(f"\n{note}\n" for note in remarks.causes("", entries, recipe.folder))
        failure = WorkloadError(f"Workload {workload.name} launched nothing{on}.{left}", fix)
        # After catching a refusal, the program may have skipped what it launches on a GPU.
        return replace(run, failure=failure, launched_nothing=not caught)
    if caught:
        return replace(run, failure=WorkloadError(f"{subject} {caught[0]}", caught[1]))
    return run


def _with_flag_advice(run: Run) -> Run:
    """Make a command's failure and notes advise flags, since it has no table to put a key in."""
    entries = [
        (entry | {"text": advising_flags(entry["text"])}, count)
        if entry["kind"] in ("note", "denied")
        else (entry, count)
        for entry, count in run.entries
    ]
    if failure := run.failure:
        cause = advising_flags(in_full(failure).removesuffix(failure.fix).removesuffix(" "))
        failure = WorkloadError(cause, advising_flags(failure.fix))
    return replace(run, entries=entries, failure=failure)


def located(path: str, folder: Path) -> str:
    return os.path.join(folder, os.path.expanduser(path))


def _start(
    stack: ExitStack,
    levels: list[Level],
    recipe: RecipeBase,
    workload: Workload,
    writes: Sequence[Path],
    group: ProcessGroup,
    command: Sequence[str],
    environment: dict[str, str],
) -> subprocess.Popen[bytes]:
    """Start a command in isolation, and add its isolation level to `levels`. `stack` ends it."""
    program, *arguments = command
    try:
        process, level = starting.start(
            group,
            [sys.executable if program == "python" else program, *arguments],
            writes,
            cwd=Path.cwd() if workload.from_command else recipe.folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except OSError as error:
        raise WorkloadError(
            f"Workload {workload.name} cannot start {program!r}: {error.strerror}.",
            "Correct its command.",
        ) from None
    levels.append(level)
    stack.callback(level.close)
    stack.callback(group.kill)
    return process
