"""Runs one workload under the recorder, and collects what its processes journalled."""

import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from kbundle.isolation import starting
from kbundle.isolation.level import Level
from kbundle.isolation.places import existing
from kbundle.model.devices import Profile
from kbundle.model.errors import WorkloadError
from kbundle.model.recipe import RecipeBase, Workload
from kbundle.pipeline import driving, readiness, refusals, remarks
from kbundle.pipeline.following import Follower, Trouble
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
    """Those that it tried to run, where it had none and failed."""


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
    scouts: bool = False,
    tuning: dict[str, Any] | None = None,
    supervise: Callable[[Path], float | None] = lambda _: 0,
) -> Run:
    """`supervise` is called often with the journals' folder, and once more at the end.

    It returns the seconds to add to the workload's timeout, or None to stop the workload.
    """
    recipe, on = project.recipe, f" on {device.id}" if device else ""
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
            device=device.to_json() if device else None,
            zeros=workload.zeros,
            gpus=workload.gpus,
            round=round,
            host_code=host_code,
            has_compilers=has_compilers or not device,
            scouts=scouts,
            tuning=tuning,
        )
        path = f"{os.path.dirname(sys.executable)}:{os.environ.get('PATH', os.defpath)}"
        environment = {**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1", **workload.env}
        plain, levels, trouble = dict(environment), list[Level](), None
        with ExitStack() as stack:
            if not session.has_compilers:
                environment |= hiding.hidden(group.scratch, environment)
            for provider in project.providers:
                surrounding = provider.surrounding(workload, session, environment)
                environment = stack.enter_context(surrounding)
            paths = [located(path, recipe.folder) for path in workload.writes] if device else ["/"]
            writes = stack.enter_context(existing(paths))
            environment |= session.publish()
            follower = Follower(group, workload, progress, lambda: supervise(group.scratch))
            stack.callback(follower.close)
            start = partial(_start, stack, levels, recipe, workload, writes)

            def start_drive() -> subprocess.Popen[bytes]:
                """It has a group and an overlay of its own, and takes no part in the recording."""
                variables = driving.environment(workload.ready, plain)
                return start(stack.enter_context(ProcessGroup()), workload.drive, variables)

            try:
                child = follower.add(start(group, workload.run, environment))
                if workload.ready:
                    driving.serve(follower, child, start_drive)
                else:
                    follower.finish(child)
            except Trouble as error:
                trouble = str(error)
        supervise(group.scratch)
        entries = list(read_journals(group.scratch))
        for level in levels:
            entries += (({"kind": "discarded", "text": str(path)}, 1) for path in level.discarded)
            entries += (({"kind": "denied", "text": text}, 1) for text in level.denials())
        asked = hiding.asked_for(group.scratch) if trouble else []
        for provider in project.providers:
            trouble = trouble or provider.trouble(group.scratch)
    failure, subject = None, f"Workload {workload.name}{on} (`{shlex.join(workload.run)}`)"
    if trouble:
        causes = [*levels[0].explain(trouble), *remarks.causes(trouble, entries, recipe.folder)]
        failure = WorkloadError("\n".join([f"{subject} {trouble}", *causes]))
    elif not any(entry["kind"] in ("use", "miss", "prebuilt") for entry, _ in entries):
        how = project.providers[0].how_to_launch.format(bundle=recipe.output.name)
        fix = f"It must {how}, in a process that inherits its environment."
        left = "".join(f"\n{note}\n" for note in remarks.causes("", entries, recipe.folder))
        failure = WorkloadError(f"Workload {workload.name} launched nothing{on}.{left}", fix)
    elif caught := refusals.verdict(workload, entries):
        failure = WorkloadError(f"{subject} {caught}")
    return Run(workload, device, entries, failure, asked)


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
    """Start a workload's command in isolation. `stack` ends it, and `levels` gets its level."""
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
