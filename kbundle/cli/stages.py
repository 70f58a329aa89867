"""The commands that make a bundle."""

from pathlib import Path
from typing import Any

import click

from kbundle.cli import options
from kbundle.model.errors import SpellingError, UsageError
from kbundle.system.progress import Progress


@click.command(cls=options.WithProgram)
@click.argument("folder", type=options.PATH, default=".")
@click.option(
    "--device", "devices", multiple=True, metavar="CARD", help="A GPU to ship CMD for. Repeatable."
)
@options.gpus
@options.reporting
def init(folder: Path, progress: Progress, **rest: Any) -> object:
    """Start a project. Overwrites nothing.

    With a command after `--`, this writes a recipe that captures its kernels. The command
    will run in FOLDER. For a vLLM or SGLang server it also writes traffic.py, which sends the
    requests. Without a command, it writes a small, commented CUDA project.
    """
    from kbundle.pipeline.init import init

    return init(folder, **rest)


@click.command()
@options.recipe
@click.option("--target", "targets", multiple=True, help="Only for this target. Repeatable.")
@options.strict
@options.reporting
@options.compiling
def build(recipe: Path, targets: tuple[str, ...], **rest: Any) -> object:
    """Compile every candidate.

    They go into kbundle-out/NAME.all.kbundle. RECIPE is a kbundle.toml or its folder.
    """
    from kbundle.model.targets import Target
    from kbundle.pipeline.build import build

    try:
        parsed = [Target.parse(target) for target in targets]
    except SpellingError as error:
        raise UsageError(f"--target: {error.cause}", error.fix) from None
    return build(options.read_recipe(recipe), targets=parsed, **rest)


@click.command(cls=options.WithProgram)
@options.recipe
@options.workloads
@options.on_device
@options.writes
@options.tolerate
@options.reporting
@options.command_flags
def replay(recipe: Path, **rest: Any) -> object:
    """Record what the workloads launch.

    Each workload runs once for each device, with no GPU, and leaves a trace in kbundle-out/traces.
    A command after `--`, such as pytest, is replayed in their place.
    """
    from kbundle.pipeline.replay import replay

    return replay(options.read_recipe(recipe), **rest)


@click.command()
@options.recipe
@click.option(
    "--trace",
    "traces",
    type=options.PATH,
    multiple=True,
    help="Add a trace, a miss log, or a folder of them. Repeatable.",
)
@click.option(
    "--skip-unservable",
    is_flag=True,
    help="Skip, with a warning, each line of a --trace log that the recipe cannot serve.",
)
@click.option("-o", "--output", type=options.PATH, help="Where to write the bundle.")
@options.require_tuned
@options.reporting
@options.compiling
def prune(recipe: Path, **rest: Any) -> object:
    """Write the bundle of launched and kept candidates.

    It also gets what the recipe's `miss_logs` ask for.
    """
    from kbundle.pipeline.prune import prune

    return prune(options.read_recipe(recipe), **rest)


@click.command(cls=options.WithProgram)
@options.recipe
@options.workloads
@options.on_device
@options.writes
@options.tolerate
@click.option("--fresh", is_flag=True, help="Also fail on an edited source, recipe or wrong pin.")
@options.host_code
@options.reporting
@options.command_flags
def check(recipe: Path, **rest: Any) -> object:
    """Replay against the shipped bundle, and list every miss.

    This needs neither a compiler nor kbundle-out, and only --fresh needs the kernels' sources.
    """
    from kbundle.pipeline.check import check

    return check(options.read_recipe(recipe), **rest)


@click.command()
@options.recipe
@options.strict
@click.option("--tune", is_flag=True, help="Race the candidates on this machine's GPU first.")
@options.budget
@options.require_tuned
@options.on_device
@options.writes
@options.tolerate
@options.reporting
@options.compiling
def ship(recipe: Path, tune: bool, budget: float, **rest: Any) -> object:
    """Build, replay, prune and check."""
    from kbundle.pipeline.ship import ship
    from kbundle.tuning.limits import Limits

    tuning = Limits(budget) if tune else None
    return ship(options.read_recipe(recipe), tuning=tuning, **rest)


COMMANDS = (init, build, replay, prune, check, ship)
