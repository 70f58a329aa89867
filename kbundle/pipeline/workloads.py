"""Runs one workload under the recorder, and collects what its processes journalled."""

import os
import re
import selectors
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from kbundle.model.devices import Profile
from kbundle.model.errors import UsageError, WorkloadError, suggestion
from kbundle.model.recipe import RecipeBase, Workload
from kbundle.pipeline import remarks
from kbundle.pipeline.project import Project
from kbundle.recording.journal import Entries, read_journals
from kbundle.recording.session import Session
from kbundle.system.processes import ProcessGroup, describe_exit
from kbundle.system.progress import Progress

_STRAGGLERS = 10
"""Seconds that a workload's children may go on for after it has exited."""
_EXCEPTION = re.compile(r"(\[rank\d+\]: )?[\w.]+(Error|Exception|Failed|Unsupported): \S")
"""Says more than what may follow it, such as a launcher's summary."""


@dataclass(frozen=True)
class Run:
    entries: Entries
    remarks: Entries
    failure: WorkloadError | None


def select(recipe: RecipeBase, names: Sequence[str], command: Sequence[str]) -> list[Workload]:
    """The named workloads, or all of them, or else one made of a command."""
    if command:
        if len(names) > 1:
            raise UsageError("A command is one workload. Give at most one --workload, to name it.")
        words = names or [Path(word).name for word in command]
        name = re.sub(r"[^\w.+]+", "-", " ".join(words)).strip("-.")[:100] or "command"
        return [Workload(name, tuple(command), from_command=True)]
    for name in names:
        if name not in recipe.workloads:
            hint = suggestion(name, recipe.workloads)
            raise UsageError(f"{recipe.path} has no workload named {name!r}. {hint}")
    return [recipe.workloads[name] for name in dict.fromkeys(names or recipe.workloads)]


def devices_for(project: Project, on_device: bool) -> list[Profile | None]:
    """A profile for each dry run, or None for one run on the real GPUs, which must be there."""
    if not on_device:
        return list(project.devices)
    from kbundle.runtime.devices import driver

    driver.gpus()
    return [None]


def run(
    project: Project,
    workload: Workload,
    mode: Literal["replay", "check", "tune"],
    device: Profile | None,
    progress: Progress,
    *,
    tuning: dict[str, Any] | None = None,
    supervise: Callable[[Path], float | None] = lambda _: 0,
) -> Run:
    """`supervise` is called often with the journals' folder, and once more at the end.

    It returns the seconds to add to the workload's timeout, or None to stop the workload.
    """
    recipe = project.recipe
    subject = f"Workload {workload.name}" + (f" on {device.id}" if device else "")
    with ProcessGroup() as group:
        session = Session(
            mode=mode,
            folder=str(group.scratch),
            bundle=str(recipe.output if mode == "check" else recipe.build_path),
            name=recipe.name,
            recipe=os.path.realpath(recipe.path),
            outputs=[os.path.abspath(path) for path in (recipe.output, recipe.build_path)],
            providers={provider.name: provider.describe() for provider in project.providers},
            device=device.to_json() if device else None,
            zeros=workload.zeros,
            gpus=workload.gpus,
            tuning=tuning,
        )
        path = os.pathsep.join(
            [os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)]
        )
        environment = {**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1", **workload.env}
        with ExitStack() as stack:
            for provider in project.providers:
                surrounding = provider.surrounding(workload, device, group.scratch, environment)
                environment = stack.enter_context(surrounding)
            process = _start(group, recipe, workload, environment | session.publish())
            stack.callback(group.kill)
            trouble = _follow(process, workload, progress, lambda: supervise(group.scratch))
        supervise(group.scratch)
        journalled = list(read_journals(group.scratch))
        for provider in project.providers:
            trouble = trouble or provider.trouble(group.scratch)
    entries = [item for item in journalled if item[0]["kind"] not in remarks.KINDS]
    said = [item for item in journalled if item[0]["kind"] in remarks.KINDS]
    if not trouble:
        return Run(entries, said, None)
    # A launcher's last words, or a library's, need not be the dry run's.
    refusals = remarks.texts("refused", said)
    causes = [cause for cause in refusals if cause[:200] not in trouble][:4]
    causes += remarks.texts("note", said) if refusals else []
    message = "\n".join([f"{subject} (`{shlex.join(workload.run)}`) {trouble}", *causes])
    return Run(entries, said, WorkloadError(message))


def nothing_launched(project: Project, workload: Workload, device: Profile | None) -> WorkloadError:
    how = project.providers[0].how_to_launch()
    return WorkloadError(
        f"Workload {workload.name} launched nothing{f' on {device.id}' if device else ''}.",
        f"It must {how}, in a process that inherits its environment.",
    )


def _start(
    group: ProcessGroup, recipe: RecipeBase, workload: Workload, environment: dict[str, str]
) -> subprocess.Popen[bytes]:
    program, *arguments = workload.run
    try:
        return group.start(
            [sys.executable if program == "python" else program, *arguments],
            cwd=None if workload.from_command else recipe.folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except OSError as error:
        raise WorkloadError(
            f"Workload {workload.name} cannot start {program!r}: {error.strerror}. "
            "Correct its command."
        ) from None


def _follow(
    process: subprocess.Popen[bytes],
    workload: Workload,
    progress: Progress,
    supervise: Callable[[], float | None],
) -> str | None:
    """Relay output until the workload and its children are done. Returns what went wrong."""
    assert process.stdout is not None
    began, exited, pending, last_line = time.monotonic(), None, b"", ""
    with process.stdout, selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        while selector.get_map() or process.poll() is None:
            if selector.select(0.05 if selector.get_map() else 0.002):
                if not (chunk := os.read(process.stdout.fileno(), 65536)):
                    selector.unregister(process.stdout)
                *lines, pending = (pending + chunk).split(b"\n")
                if pending and (not chunk or len(pending) > 65536):
                    lines, pending = [*lines, pending], b""
                for line in lines:
                    progress.log(text := line.decode(errors="replace").rstrip())
                    if not _EXCEPTION.match(last_line) or _EXCEPTION.match(text):
                        last_line = text.strip() or last_line
            now = time.monotonic()
            if (allowance := supervise()) is None:
                return "was stopped."
            if workload.timeout and now - began > workload.timeout + allowance and not exited:
                return f"passed its timeout of {workload.timeout:g} s. Raise it, or do less work."
            if process.poll() is not None and now - (exited := exited or now) > _STRAGGLERS:
                progress.log(f"Workload {workload.name} left processes running. Stopping them.")
                break
    if code := process.wait():
        return f"{describe_exit(code)}{f': {last_line:.500}' if last_line else '.'}"
    return None
