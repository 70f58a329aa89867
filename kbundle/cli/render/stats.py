"""Shows what a served program got from its bundle."""

from kbundle.cli.render import duration, say, table
from kbundle.hooks.table import title_of
from kbundle.pipeline.stats import Counts, StatsReport


def render(report: StatsReport) -> None:
    say(f"kbundle served a program that ran for {duration(report.seconds)}:")
    rows = [_row(title_of(jit), counts) for jit, counts in report.jits.items()]
    if len(rows) != 1:
        rows.append(_row("All", report.total))
    table(["JIT", ">Hits", ">Inexact", ">Misses", ">Traced", ">Serving", ">Compiling"], rows)


def _row(title: str, counts: Counts) -> list[object]:
    times = map(duration, (counts.serving_seconds, counts.compiling_seconds))
    return [title, counts.hits, counts.inexact, counts.misses, counts.traced, *times]
