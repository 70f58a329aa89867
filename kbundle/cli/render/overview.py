"""The parts of a bundle's summary that the terminal and the HTML page share, as plain text."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from kbundle.cli.render import counted, size
from kbundle.hooks.table import title_of
from kbundle.pipeline.left_out import LeftOut
from kbundle.pipeline.overview import PackageTotal, Summary

NOT_RECORDED = "This bundle does not record which kernels its replay could not capture."
LEFT_OUT_LABELS = {
    "skipped": "Skipped",
    "uncaptured": "Not captured",
    "traced": "Traced in production",
    "rejected": "Rejected",
    "unused": "Unused",
}


def package_table(totals: Sequence[PackageTotal]) -> tuple[list[str], list[list[str]]]:
    """Return the headings and the rows, without the columns that would be empty."""
    columns = {
        "JIT": [title_of(total.jit) if total.jit else "(recipe)" for total in totals],
        "Package": [total.package or "" for total in totals],
        ">Kernels": [_count(total.kernels) for total in totals],
        ">Candidates": [_count(total.candidates) for total in totals],
        ">Graphs": [_count(total.graphs) for total in totals],
        ">Builds": [_count(total.builds) for total in totals],
        ">Size": [size(total.bytes) for total in totals],
    }
    filled = {heading: cells for heading, cells in columns.items() if any(cells)}
    return [*filled], [list(row) for row in zip(*filled.values(), strict=True)]


def devices_of(summary: Summary) -> str:
    targets = ", ".join(map(str, summary.targets))
    if not summary.devices:
        return f"any that runs {targets}" if targets else "none"
    return ", ".join(summary.devices) + (f", with machine code for {targets}" if targets else "")


def by_cause(items: Iterable[LeftOut]) -> dict[tuple[str, str], list[str]]:
    """Group the names of what is left out under each label and cause."""
    groups = defaultdict(list)
    for item in items:
        count = f" ({counted(item.candidates, 'candidate')})" if item.candidates else ""
        groups[LEFT_OUT_LABELS[item.kind], item.cause].append(item.name + count)
    return groups


def _count(value: int) -> str:
    return f"{value:,}" if value else ""
