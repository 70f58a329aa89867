"""Prints reports, with a module for each pipeline module. Users' text is never read as markup."""

import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import click

from kbundle.cli.text import printable
from kbundle.model.errors import short_lines
from kbundle.model.warning import split_warning

_WIDE = 10_000


def say(text: object = "", *, label: str = "", color: str | None = None) -> None:
    heading = click.style(f"{label:<8} ", fg=color or "green", bold=True) if label else ""
    click.echo(
        heading + click.style(printable(text), fg=None if label else color, reset=bool(color))
    )


def note(*texts: str) -> None:
    """Print each warning under its name, and anything else as a note."""
    for label, text in map(split_warning, texts):
        say(short_lines(text), label=label or "Note", color="yellow")


def quote(text: str) -> None:
    for line in short_lines(text).splitlines():
        say(f"    {line}")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. A heading that starts with ">" aligns its column to the right.

    Long cells are folded only on a terminal.
    """
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        if heading.startswith(">"):
            grid.add_column(heading[1:], justify="right", no_wrap=True)
        else:
            grid.add_column(heading, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _WIDE)
    with console.capture() as captured:
        console.print(grid)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def size(count: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(count) >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 100 else f"{seconds:,.0f} s"


def counted(count: int, noun: str) -> str:
    if count != 1:
        noun += "es" if noun.endswith(("ch", "ss")) else "s"
    return f"{count:,} {noun}"


def with_builds(text: str, candidates: int, builds: int) -> str:
    """Add the builds that ship whole to a count of candidates, or replace a count of zero."""
    if not builds:
        return text
    return f"{text} and {counted(builds, 'build')}" if candidates else counted(builds, "build")


def short_path(path: Path) -> str:
    """Return a path as the user would type it in the current folder."""
    return min(os.path.relpath(path), str(path), key=len)
