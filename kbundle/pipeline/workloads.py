"""Runs one workload under the recorder, and collects what its processes journalled."""

import os
import re
import selectors
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from kbundle.bundle.format import family_to_json
from kbundle.dryrun import libraries, management
from kbundle.dryrun.building import CannotBuild
from kbundle.dryrun.home import private_home
from kbundle.hooks.watching import reaching
from kbundle.model.devices import Profile
from kbundle.model.errors import UsageError, WorkloadError, listing, suggestion
from kbundle.model.recipe import RecipeBase, Workload
from kbundle.pipeline.project import Project
from kbundle.pipeline.remarks import Remarks
from kbundle.recording.journal import read_journals
from kbundle.recording.session import Session
from kbundle.system.processes import ProcessGroup, describe_exit
from kbundle.system.progress import Progress

_STRAGGLERS = 10
"""Seconds that a workload's children may go on for after it has exited."""
_EXCEPTION = re.compile(r"(\[rank\d+\]: )?[\w.]+(Error|Exception|Failed|Unsupported): \S")
"""Says more than what may follow it, such as a launcher's summary."""
_UNREACHED_CACHE = "unreached"


@dataclass(frozen=True)
class Run:
    entries: list[tuple[dict[str, Any], int]]
    remarks: Remarks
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
            families={name: family_to_json(family) for name, family in project.families.items()},
            device=device.to_json() if device else None,
            zeros=workload.zeros,
            gpus=workload.gpus,
            tuning=tuning,
            capture=_capture(project),
        )
        with _environment(recipe, workload, device, group.scratch) as environment:
            process = _start(group, recipe, workload, environment | session.publish())
            try:
                trouble = _follow(process, workload, progress, lambda: supervise(group.scratch))
            finally:
                group.kill()
        supervise(group.scratch)
        entries = list(read_journals(group.scratch))
        if not trouble and (escaped := _escaped(group.scratch)):
            trouble = (
                f"compiled {listing(escaped, most=4)} in a process that capture did not reach. "
                "Start Python there without -E, -I or -S, and keep its PYTHONPATH."
            )
    remarks = Remarks()
    entries = [(entry, count) for entry, count in entries if not remarks.take(entry)]
    if not trouble:
        return Run(entries, remarks, None)
    # A launcher's last words, or a library's, need not be the dry run's.
    causes = [cause for cause in sorted(remarks.refusals) if cause[:200] not in trouble]
    causes = [*causes[:4], *sorted(remarks.general if remarks.refusals else ())]
    message = "\n".join([f"{subject} (`{shlex.join(workload.run)}`) {trouble}", *causes])
    return Run(entries, remarks, WorkloadError(message))


def nothing_launched(
    recipe: RecipeBase, workload: Workload, device: Profile | None
) -> WorkloadError:
    how = f"call kbundle.load({recipe.output.name!r}) and launch or warm a kernel"
    if recipe.capture:
        how = "launch or warm up a Triton kernel that `skip` does not list"
    return WorkloadError(
        f"Workload {workload.name} launched nothing{f' on {device.id}' if device else ''}. It "
        f"must {how}, in a process that inherits its environment."
    )


def _capture(project: Project) -> dict[str, Any] | None:
    if (settings := project.recipe.capture) is None:
        return None
    return {**settings.to_json(), "winners": [w.to_json() for w in project.tuning.captured_winners]}


def _escaped(scratch: Path) -> list[str]:
    """Processes that take part use another Triton cache than the one that they are all given."""
    return sorted({path.stem for path in (scratch / _UNREACHED_CACHE).glob("*/*.cubin")})


@contextmanager
def _environment(
    recipe: RecipeBase, workload: Workload, device: Profile | None, scratch: Path
) -> Iterator[dict[str, str]]:
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    environment = {**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1", **workload.env}
    if recipe.capture:
        environment = reaching(environment) | {"TRITON_CACHE_DIR": str(scratch / _UNREACHED_CACHE)}
    if not (recipe.capture and device):
        yield environment
        return
    with suppress(CannotBuild):
        environment |= libraries.environment(device, workload.gpus, environment)
        # The shell's choice among the real GPUs says nothing of the dry run's.
        if "CUDA_VISIBLE_DEVICES" not in workload.env:
            environment.pop("CUDA_VISIBLE_DEVICES", None)
    environment |= management.environment(device, workload.gpus, scratch, environment)
    with private_home(scratch, environment) as home:
        yield environment | home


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
