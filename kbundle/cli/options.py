"""What commands share: options, and the way that a report or an error reaches the user."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kbundle.model.devices import MOST_GPUS
from kbundle.model.errors import Error, UsageError

if TYPE_CHECKING:
    from kbundle.model.recipe import ParsedRecipe

PATH = click.Path(path_type=Path, readable=False)
_INTERRUPTED = 130


class Seconds(click.FloatRange):
    name = "seconds"

    def __init__(self) -> None:
        super().__init__(min=0, min_open=True)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not math.isfinite(seconds := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number of seconds.", param, ctx)
        return seconds


class WithProgram(click.Command):
    """A command that takes a program to run after `--`, as its `command` parameter."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        if split == len(args) - 1:
            raise click.UsageError("Give a command after `--`.", ctx)
        rest = super().parse_args(ctx, args[:split])
        ctx.params["command"] = tuple(args[split + 1 :])
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- CMD...]"]


recipe = click.argument("recipe", type=PATH, default=".")
bundle = click.argument("bundle", type=PATH)
strict = click.option("--strict", is_flag=True, help="Fail if the compiler rejects any candidate.")
workloads = click.option(
    "--workload", "names", multiple=True, metavar="NAME", help="Only this workload. Repeatable."
)
host_code = click.option(
    "--host-code",
    is_flag=True,
    help="Also run the bundle's host code. Use this only on a bundle that you trust.",
)
gpus = click.option(
    "--gpus", type=click.IntRange(1, MOST_GPUS), help="How many GPUs CMD uses at once."
)
on_device = click.option("--on-device", is_flag=True, help="Run on the real GPU, not as a dry run.")
writes = click.option(
    "--writes",
    type=click.Path(readable=False),
    multiple=True,
    envvar="KBUNDLE_WRITES",
    help="Keep what a dry run writes at this path. All else is thrown away. Repeatable.",
)
tolerate = click.option(
    "--tolerate",
    multiple=True,
    metavar="NAME",
    help="Let the program catch this refusal of the dry run. Takes `*`. Repeatable.",
)
require_tuned = click.option(
    "--require-tuned", is_flag=True, help="Fail if a bucket is untuned or its winner is stale."
)
budget = click.option(
    "--budget", type=Seconds(), default=10, show_default=True, help="Seconds for each race."
)


def command_flags(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give a command `--readback`, `--gpus` and `--env`, which reach it as `flags`."""

    @click.option(
        "--readback",
        type=click.Choice(["error", "zeros"]),
        help="What CMD gets when it reads a made-up result.  [default: error]",
    )
    @gpus
    @click.option(
        "--env", multiple=True, metavar="NAME=VALUE", help="Set a variable for CMD. Repeatable."
    )
    @functools.wraps(function)
    def command(readback: str | None, gpus: int | None, env: Sequence[str], **options: Any) -> Any:
        from kbundle.pipeline.command_flags import CommandFlags

        return function(flags=CommandFlags(readback, gpus, pairs("--env", env)), **options)

    return command


def pairs(option: str, words: Sequence[str]) -> dict[str, str]:
    """Read the NAME=VALUE words that were given to a repeatable option."""
    for word in words:
        if word.find("=") < 1:
            raise UsageError(f"{option} {word}: this is not a pair.", "Write it as NAME=VALUE.")
    return {name: value for name, _, value in (word.partition("=") for word in words)}


def read_recipe(location: Path) -> "ParsedRecipe":
    from kbundle.compiler import recipes

    return recipes.read_recipe(location)


def compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give a command `-j` and `--scheduler`, which reach it as `workers`."""

    @click.option(
        "-j", "--jobs", type=click.IntRange(min=1), help="Compilers at once.  [default: every core]"
    )
    @click.option("--scheduler", metavar="ADDRESS", help="Compile on this Dask cluster.")
    @functools.wraps(function)
    def command(jobs: int | None, scheduler: str | None, **options: Any) -> Any:
        from kbundle.compiler.cache import Cache
        from kbundle.compiler.pool import Pool, Workers

        workers: Workers = Pool(jobs)
        if scheduler:
            from kbundle.compiler.cluster import Cluster

            workers = Cluster(scheduler, options["progress"])
        with closing(workers):
            report = function(workers=workers, **options)
        Cache.default().tidy(eager=True)
        return report

    return command


def reporting(function: Callable[..., Any]) -> Callable[..., None]:
    """Give a command `--json` and a `progress`, and turn what it returns or raises into output."""

    @click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
    @functools.wraps(function)
    def command(as_json: bool, markdown: bool = False, **options: Any) -> None:
        from kbundle.cli import terminal

        try:
            with terminal.progress_display() as progress:
                report = function(progress=progress, **options)
            terminal.show(report, "json" if as_json else "markdown" if markdown else "text")
        except BrokenPipeError:
            raise
        except (Error, OSError) as error:
            terminal.show_error(error, as_json=as_json)
            sys.exit(2 if isinstance(error, UsageError) else 1)
        except MemoryError:
            message = "This ran out of memory, and nothing was lost. Allow it more, or lower -j."
            terminal.show_error(message, as_json=as_json)
            sys.exit(1)
        except KeyboardInterrupt as interrupt:
            kept = str(interrupt) or "Finished work is kept, and earlier files are whole."
            click.echo(f"Interrupted. {kept}", err=True)
            sys.exit(_INTERRUPTED)
        if failure := getattr(report, "error", None):
            terminal.show_error(failure, as_json=False)
            sys.exit(1)

    return command
