"""Results go to stdout, and progress and errors to stderr: as bars on a terminal, else as lines."""

import importlib
import io
import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

import click

from kbundle.cli.text import printable
from kbundle.model.errors import Error, in_full, short_lines
from kbundle.model.records import encoded
from kbundle.system.progress import Progress

_LOG_INTERVAL = 5


class _LineProgress(Progress):
    def begin(self, title: str, total: int) -> None:
        self._title, self._total, self._done, self._last = title, total, 0, time.monotonic()
        self.log(f"{title}: 0 of {total}")

    def advance(self, done: int = 1) -> None:
        self._done += done
        if self._done == self._total or time.monotonic() - self._last > _LOG_INTERVAL:
            self._last = time.monotonic()
            self.log(f"{self._title}: {self._done} of {self._total}")

    def log(self, line: str) -> None:
        click.echo(printable(line), err=True)


@contextmanager
def progress_display() -> Iterator[Progress]:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    if not sys.stderr.isatty():
        yield _LineProgress()
        return
    from kbundle.cli.bars import BarProgress

    with BarProgress() as bars:
        yield bars


def show(report: Any, form: Literal["text", "json", "markdown"]) -> None:
    try:
        _show(report, form)
    except OSError as error:
        if isinstance(error, BrokenPipeError) or error.filename:
            raise
        _give_up_on_stdout()
        raise Error(
            f"Cannot write the report to standard output: {error.strerror}.",
            "The work itself is done; free some space, or send the output elsewhere.",
        ) from None


def _give_up_on_stdout() -> None:
    """Send stdout to /dev/null, or Python would flush it again at exit and report that too."""
    with suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _show(report: Any, form: str) -> None:
    if form == "json":
        click.echo(json.dumps(encoded(report), indent=1))
        return
    # A renderer is named after its pipeline module, so only the one that is needed is imported.
    stage = type(report).__module__.rpartition(".")[2]
    module = importlib.import_module(f"kbundle.cli.render.{stage}")
    (module.render_markdown if form == "markdown" else module.render)(report)


def show_error(error: object, *, as_json: bool) -> None:
    if isinstance(error, OSError) and error.strerror:
        error = f"{error.filename or 'the system refused'}: {error.strerror}."
    if as_json:
        try:
            click.echo(json.dumps({"error": in_full(error)}))
        except OSError:
            _give_up_on_stdout()
    text = short_lines(printable(error))
    click.echo(click.style("error: ", fg="red", bold=True) + text, err=True)
