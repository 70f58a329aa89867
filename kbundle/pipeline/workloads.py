"""Chooses workloads, and runs each for every device and as often as it takes."""

import itertools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from kbundle.compiler.pool import usable_cores
from kbundle.model.errors import UsageError, suggestion
from kbundle.model.recipe import RecipeBase, Workload
from kbundle.pipeline import refusals
from kbundle.pipeline.command_flags import NO_FLAGS, CommandFlags
from kbundle.pipeline.project import Project
from kbundle.pipeline.running import Run, located, run
from kbundle.recording.journal import of_kind
from kbundle.recording.session import Mode
from kbundle.system.progress import Progress

How = Callable[[Callable[..., Run]], Run]
"""It is given a function that takes the options of `run`, and may call that more than once."""


def select(
    recipe: RecipeBase,
    names: Sequence[str],
    command: Sequence[str],
    mode: Mode,
    writes: Sequence[str] = (),
    tolerate: Sequence[str] = (),
    flags: CommandFlags = NO_FLAGS,
) -> list[Workload]:
    """Return the named workloads, or all of them, or else one that is made of a command.

    `writes` and `tolerate` are added to each workload's own. Those paths are relative to the
    current folder.
    """
    if flags.given and not command:
        key = flags.given[0]
        raise UsageError(
            f"--{key} is for a command that is given after `--`.",
            f"For a workload of the recipe, set `{key}` in its table.",
        )
    if not all(writes):
        raise UsageError("--writes or KBUNDLE_WRITES has an empty path.", "Name a file or folder.")
    added = tuple(located(path, Path.cwd()) for path in writes)

    def extended(own: Workload) -> Workload:
        return replace(own, writes=own.writes + added, tolerate=(*own.tolerate, *tolerate))

    if command:
        if len(names) > 1:
            raise UsageError(
                "A command is one workload.", "Give at most one --workload, to name it."
            )
        words = names or [Path(word).name for word in command]
        name = re.sub(r"[^\w.+]+", "-", " ".join(words)).strip("-.")[:100] or "command"
        return [extended(flags.applied_to(Workload(name, tuple(command), from_command=True)))]
    for name in names:
        if name not in recipe.workloads:
            hint = suggestion(name, recipe.workloads)
            raise UsageError(f"{recipe.path} has no workload named {name!r}.", hint)
    if not recipe.workloads:
        fix = f"Add a [workloads.NAME] table, or give a command: kbundle {mode} -- python app.py"
        raise UsageError(f"{recipe.path} has no workloads to {mode}.", fix)
    chosen = (recipe.workloads[name] for name in dict.fromkeys(names or recipe.workloads))
    return [*map(extended, chosen)]


def run_all(
    project: Project,
    chosen: list[Workload],
    mode: Mode,
    on_device: bool,
    progress: Progress,
    how: How = operator.call,
) -> Iterator[Run]:
    """Run each workload as a dry run for every device, or once on the real GPUs."""
    if on_device:
        from kbundle.runtime.devices import driver

        driver.gpus()
    devices = [None] if on_device else project.devices
    progress.begin(f"{mode.capitalize()}ing", len(chosen) * len(devices))
    for workload, device in itertools.product(chosen, devices):
        progress.status(subject := workload.name + (f" on {device.id}" if device else ""))
        run_once = partial(run, project, workload, mode, device, progress)
        if mode == "replay" and device and usable_cores() > 1:
            run_once = partial(_compiling_ahead, run_once)
        try:
            finished = how(partial(_in_rounds, run_once))
        except KeyboardInterrupt:
            if mode != "replay":
                raise
            raise KeyboardInterrupt(
                f"Nothing that workload {subject} recorded in this run is kept, so it must be "
                "replayed from its start. Earlier traces and compiled kernels are kept."
            ) from None
        yield finished
        progress.advance()


def unused_tolerate_warnings(runs: Sequence[Run]) -> Iterator[str]:
    """Warn of entries of `tolerate` that were not needed. Only a finished dry run shows that."""
    return refusals.notes((r.workload, r.entries) for r in runs if r.device and not r.failure)


def _compiling_ahead(run_once: Callable[..., Run], **options: Any) -> Run:
    """Run a workload without waiting for slow compiles, and again if it got a placeholder for any.

    In that case the first run only filled the cache, and proves nothing.
    """
    scouted = run_once(scouts=True, **options)
    if not any(of_kind("provisional", scouted.entries)):
        return scouted
    compiled = ((entry, 1) for entry in of_kind("compiled", scouted.entries))
    return replace(whole := run_once(**options), entries=[*whole.entries, *compiled])


def _in_rounds(run_once: Callable[..., Run], **options: Any) -> Run:
    """Run a workload once for each possible winner of a race whose winner the program reads.

    Only the first run's launches are counted.
    """
    whole, done = run_once(**options), 1
    while not whole.failure and any(e["count"] > done for e in of_kind("rounds", whole.entries)):
        again, done = run_once(round=done, **options), done + 1
        whole = replace(again, entries=[*whole.entries, *((e, 0) for e, _ in again.entries)])
    return whole
