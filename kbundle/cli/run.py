"""`kbundle run`: becomes a program whose captured kernels are served from a bundle."""

import os
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

import click

from kbundle.cli import options
from kbundle.model.errors import Error, UsageError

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
def run(bundle: Path, only: tuple[str, ...], command: tuple[str, ...], **rest: Any) -> None:
    """Run a program on a bundle's captured kernels.

    This becomes CMD, so signals and the exit status are the program's own.
    """
    from kbundle.providers.captured.environment import prepare
    from kbundle.providers.captured.options import ServeOptions

    if not command:
        raise click.UsageError("Give the command to run after `--`.")
    try:
        environment = prepare(ServeOptions.of(bundle, only=only or None, **rest), command[0])
    except Error as error:
        _fail(error, 2 if isinstance(error, UsageError) else 1)
    # Python ignores these, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        status = _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN
        _fail(f"Cannot start {command[0]!r}: {cause}. Correct the command.", status)


def _fail(error: object, status: int) -> NoReturn:
    from kbundle.cli.terminal import show_error

    show_error(error, as_json=False)
    sys.exit(status)
