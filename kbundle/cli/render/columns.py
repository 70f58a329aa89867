"""Prints text and tables within 100 columns, on a terminal and in a log alike."""

import textwrap
from collections.abc import Iterable, Sequence

from kbundle.cli.render import say, table
from kbundle.cli.text import printable

WIDTH = 100
_LABEL_WIDTH = 9
_COLUMN_GAP = 2


def wrapped(text: object, width: int = WIDTH, indent: str = "", hanging: str = "") -> list[str]:
    """Break text into lines, at spaces where possible. Lines after the first start with `hanging`.

    Nothing is dropped but control characters and repeated spaces.
    """
    words = " ".join(printable(text).split())
    # textwrap counts characters, and some scripts take two columns for each.
    for characters in range(width, len(hanging or indent), -1):
        lines = textwrap.wrap(
            words,
            characters,
            initial_indent=indent,
            subsequent_indent=hanging or indent,
            break_on_hyphens=False,
        )
        if all(_columns(line) <= width for line in lines):
            break
    return lines or [""]


def paragraph(text: object, *, label: str = "", color: str | None = None) -> None:
    """Print wrapped text, with every line to the right of the label if there is one."""
    if not label:
        say("\n".join(wrapped(text, hanging="  ")))
        return
    lines = wrapped(text, WIDTH - _LABEL_WIDTH)
    say(f"\n{'':{_LABEL_WIDTH}}".join(lines), label=label, color=color)


def indented(text: object, by: int = 4) -> None:
    say("\n".join(wrapped(text, indent=" " * by, hanging=" " * (by + 2))))


def narrow_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a `table`, folding the cells of its widest columns until it fits."""
    cells = [[" ".join(printable(cell).split()) for cell in row] for row in rows]
    least = [len(heading.removeprefix(">")) for heading in headings]
    widths = [max(map(_columns, column)) for column in zip(*cells, strict=True)] or least
    widths = [max(own, floor, 1) for own, floor in zip(widths, least, strict=True)]
    while sum(widths) + _COLUMN_GAP * (len(widths) - 1) > WIDTH:
        foldable = (number for number, floor in enumerate(least) if widths[number] > floor)
        widths[max(foldable, key=widths.__getitem__)] -= 1
    folded = (
        ["\n".join(wrapped(*pair)) for pair in zip(row, widths, strict=True)] for row in cells
    )
    table(headings, folded)


def _columns(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return max(cell_len(text), len(text))
