"""`kbundle run`: starts a program whose captured kernels are served from a bundle."""

import os
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NoReturn

import click

from kbundle.cli import options
from kbundle.model.errors import Error, UsageError
from kbundle.system import parenting

_CANNOT_RUN, _NOT_FOUND = 126, 127


@click.command(cls=options.WithProgram)
@options.bundle
@click.option(
    "--on-miss",
    type=click.Choice(["compile", "error"]),
    default="compile",
    show_default=True,
    help="What a kernel that the bundle lacks does.",
)
@click.option("--sha256", metavar="HEX", help="Serve only the bundle that has this digest.")
@click.option("--only", multiple=True, metavar="NAME", help="Serve just such kernels. Repeatable.")
@options.host_code
@click.option("--stats", is_flag=True, help="Print hits, misses and time when the program ends.")
@click.option(
    "--stats-json",
    type=options.PATH,
    metavar="FILE",
    help="Write those figures to FILE as JSON.",
)
def run(
    bundle: Path,
    only: tuple[str, ...],
    command: tuple[str, ...],
    stats: bool,
    stats_json: Path | None,
    **rest: Any,
) -> None:
    """Run a program on a bundle's captured kernels.

    Signals and the exit status are the program's own.
    """
    from kbundle.providers.captured.environment import prepare
    from kbundle.providers.captured.options import ServeOptions

    if not command:
        _fail(UsageError("There is no command to run.", "Give one after `--`."), 2)
    try:
        environment = prepare(ServeOptions.of(bundle, only=only or None, **rest), command[0])
    except Error as error:
        _fail(error, 2 if isinstance(error, UsageError) else 1)
    try:
        if stats or stats_json:
            _run_counting(command, environment, stats, stats_json)
        for number in parenting.IGNORED_BY_PYTHON:
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(command[0], command, environment)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        status = _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN
        _fail(f"Cannot start {command[0]!r}: {cause}. Correct the command.", status)


def _run_counting(
    command: Sequence[str], environment: Mapping[str, str], prints: bool, path: Path | None
) -> NoReturn:
    """Stay as the program's parent, so that the figures appear however it ends."""
    from kbundle.cli.terminal import show, show_error
    from kbundle.pipeline.stats import run_counting, write_stats

    try:
        if path:
            write_stats(path, None)  # A path that will not do must fail before the program runs.
        report = run_counting(command, environment)
    except Error as error:
        _fail(error, 2 if isinstance(error, UsageError) else 1)
    try:
        if prints:
            with redirect_stdout(sys.stderr):
                show(report, "text")
        if path:
            write_stats(path, report)
    except (Error, OSError) as error:
        show_error(error, as_json=False)
    parenting.exit_with(report.status)


def _fail(error: object, status: int) -> NoReturn:
    from kbundle.cli.terminal import show_error

    show_error(error, as_json=False)
    sys.exit(status)
