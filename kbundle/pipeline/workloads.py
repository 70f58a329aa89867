"""Runs one workload under the recorder, and collects what its processes journalled."""

import itertools
import operator
import os
import re
import selectors
import shlex
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from kbundle.compiler.pool import usable_cores
from kbundle.isolation import starting
from kbundle.isolation.level import Level
from kbundle.isolation.places import existing
from kbundle.model.devices import Profile
from kbundle.model.errors import UsageError, WorkloadError, suggestion
from kbundle.model.recipe import RecipeBase, Workload
from kbundle.pipeline import remarks
from kbundle.pipeline.project import Project
from kbundle.recording.journal import Entries, of_kind, read_journals
from kbundle.recording.session import Mode, Session
from kbundle.system.processes import ProcessGroup, describe_exit, last_words
from kbundle.system.progress import Progress
from kbundle.toolkit import hiding

_TAIL = 2000
"""Lines of output that are kept, to say why a workload failed."""
_STRAGGLERS = 10
"""Seconds that a workload's children may go on for after it has exited."""


@dataclass(frozen=True)
class Run:
    workload: Workload
    device: Profile | None
    entries: Entries
    failure: WorkloadError | None
    compilers: Sequence[str] = ()
    """Those that it tried to run, where it had none and failed."""


def select(
    recipe: RecipeBase,
    names: Sequence[str],
    command: Sequence[str],
    mode: Mode,
    writes: Sequence[str] = (),
) -> list[Workload]:
    """The named workloads, or all of them, or else one made of a command.

    `writes` are paths from the current folder, which each gets beside its own.
    """
    if not all(writes):
        raise UsageError("--writes or KBUNDLE_WRITES has an empty path.", "Name a file or folder.")
    added = tuple(_located(path, Path.cwd()) for path in writes)
    if command:
        if len(names) > 1:
            raise UsageError(
                "A command is one workload.", "Give at most one --workload, to name it."
            )
        words = names or [Path(word).name for word in command]
        name = re.sub(r"[^\w.+]+", "-", " ".join(words)).strip("-.")[:100] or "command"
        return [Workload(name, tuple(command), writes=added, from_command=True)]
    for name in names:
        if name not in recipe.workloads:
            hint = suggestion(name, recipe.workloads)
            raise UsageError(f"{recipe.path} has no workload named {name!r}.", hint)
    if not recipe.workloads:
        fix = f"Add a [workloads.NAME] table, or give a command: kbundle {mode} -- python app.py"
        raise UsageError(f"{recipe.path} has no workloads to {mode}.", fix)
    chosen = (recipe.workloads[name] for name in dict.fromkeys(names or recipe.workloads))
    return [replace(workload, writes=workload.writes + added) for workload in chosen]


def run_all(
    project: Project,
    chosen: list[Workload],
    mode: Mode,
    on_device: bool,
    progress: Progress,
    how: Callable[[Callable[..., Run]], Run] = operator.call,
) -> Iterator[Run]:
    """Each as a dry run for every device, or else once on the real GPUs, which must be there.

    `how` is given a function that takes the options of `run`, and may call it more than once.
    """
    if on_device:
        from kbundle.runtime.devices import driver

        driver.gpus()
    devices = [None] if on_device else project.devices
    progress.begin(f"{mode.capitalize()}ing", len(chosen) * len(devices))
    for workload, device in itertools.product(chosen, devices):
        progress.status(workload.name + (f" on {device.id}" if device else ""))
        run_once = partial(run, project, workload, mode, device, progress)
        if mode == "replay" and device and usable_cores() > 1:
            run_once = partial(_scouting, run_once)
        yield how(partial(_in_rounds, run_once))
        progress.advance()


def _scouting(run_once: Callable[..., Run], **options: Any) -> Run:
    """A run that was given any placeholder only fills the cache, and proves nothing."""
    scouted = run_once(scouts=True, **options)
    if not any(of_kind("provisional", scouted.entries)):
        return scouted
    compiled = ((entry, 1) for entry in of_kind("compiled", scouted.entries))
    return replace(whole := run_once(**options), entries=[*whole.entries, *compiled])


def _in_rounds(run_once: Callable[..., Run], **options: Any) -> Run:
    """A program that looks at a race's winner runs again for each rival. Launches count once."""
    whole, done = run_once(**options), 1
    while not whole.failure and any(e["count"] > done for e in of_kind("rounds", whole.entries)):
        again, done = run_once(round=done, **options), done + 1
        whole = replace(again, entries=[*whole.entries, *((e, 0) for e, _ in again.entries)])
    return whole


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
        with ExitStack() as stack:
            if not session.has_compilers:
                environment |= hiding.hidden(group.scratch, environment)
            for provider in project.providers:
                surrounding = provider.surrounding(workload, session, environment)
                environment = stack.enter_context(surrounding)
            paths = [_located(path, recipe.folder) for path in workload.writes] if device else ["/"]
            writes = stack.enter_context(existing(paths))
            environment |= session.publish()
            process, level = _start(group, recipe, workload, environment, writes)
            stack.callback(level.close)
            stack.callback(group.kill)
            trouble = _follow(process, workload, progress, lambda: supervise(group.scratch))
        supervise(group.scratch)
        entries = list(read_journals(group.scratch))
        entries += (({"kind": "discarded", "text": str(path)}, 1) for path in level.discarded)
        asked = hiding.asked_for(group.scratch) if trouble else []
        entries += (({"kind": "denied", "text": text}, 1) for text in level.denials())
        for provider in project.providers:
            trouble = trouble or provider.trouble(group.scratch)
    failure = None
    if trouble:
        causes = [*level.explain(trouble), *remarks.causes(trouble, entries, recipe.folder)]
        subject = f"Workload {workload.name}{on} (`{shlex.join(workload.run)}`)"
        failure = WorkloadError("\n".join([f"{subject} {trouble}", *causes]))
    elif not any(entry["kind"] in ("use", "miss", "prebuilt") for entry, _ in entries):
        how = project.providers[0].how_to_launch.format(bundle=recipe.output.name)
        fix = f"It must {how}, in a process that inherits its environment."
        left = "".join(f"\n{note}\n" for note in remarks.causes("", entries, recipe.folder))
        failure = WorkloadError(f"Workload {workload.name} launched nothing{on}.{left}", fix)
    return Run(workload, device, entries, failure, asked)


def _located(path: str, folder: Path) -> str:
    return os.path.join(folder, os.path.expanduser(path))


def _start(
    group: ProcessGroup,
    recipe: RecipeBase,
    workload: Workload,
    environment: dict[str, str],
    writes: Sequence[Path],
) -> tuple[subprocess.Popen[bytes], Level]:
    program, *arguments = workload.run
    try:
        return starting.start(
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


def _follow(
    process: subprocess.Popen[bytes],
    workload: Workload,
    progress: Progress,
    supervise: Callable[[], float | None],
) -> str | None:
    """Relay output until the workload and its children are done. Returns what went wrong."""
    assert process.stdout is not None
    began, exited, pending, lines_seen = time.monotonic(), None, b"", deque[str](maxlen=_TAIL)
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
                    lines_seen.append(text)
            now = time.monotonic()
            if (allowance := supervise()) is None:
                return "was stopped."
            if workload.timeout and now - began > workload.timeout + allowance and not exited:
                return f"passed its timeout of {workload.timeout:g} s. Raise it, or do less work."
            if process.poll() is not None and now - (exited := exited or now) > _STRAGGLERS:
                progress.log(f"Workload {workload.name} left processes running. Stopping them.")
                break
    if code := process.wait():
        last_line = last_words(lines_seen)
        return f"{describe_exit(code)}{f': {last_line:.500}' if last_line else '.'}"
    return None
