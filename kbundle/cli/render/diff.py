import re
from collections.abc import Iterator, Sequence
from dataclasses import astuple

from kbundle.cli.render import say, size, table
from kbundle.model.candidates import brief, describe, describe_bucket
from kbundle.pipeline.diff import Change, DiffReport

_MARKDOWN_ROWS = 50
"""The most rows in one table, since a pull request's comment holds about 65,000 characters."""
_Section = tuple[str, list[str], Sequence[Sequence[object]]]


def render(report: DiffReport) -> None:
    for title, headings, rows in _sections(report):
        say(f"{len(rows):,}", label=f"{title} ")
        table(headings, rows)
        say()
    say(_summary(report), label="Bundle")


def render_markdown(report: DiffReport) -> None:
    say(f"### {_escape(report.name)}\n\n{_summary(report)}")
    for title, headings, rows in _sections(report):
        say(f"\n**{title}** ({len(rows):,})\n")
        say(f"| {' | '.join(heading.removeprefix('>') for heading in headings)} |")
        say(f"| {' | '.join('--:' if heading[0] == '>' else '---' for heading in headings)} |")
        for row in rows[:_MARKDOWN_ROWS]:
            say(f"| {' | '.join(map(_escape, row))} |")
        if len(rows) > _MARKDOWN_ROWS:
            say(f"\nand {len(rows) - _MARKDOWN_ROWS:,} more.")


def _summary(report: DiffReport) -> str:
    growth = report.bytes.new - report.bytes.old
    if not growth and not any(_sections(report)):
        return f"No candidate, winner, rule or size changed: {size(report.bytes.new)}."
    return (
        f"{_change(report.candidates)} candidate{'s' * (report.candidates.new != 1)}, "
        f"{size(report.bytes.old)} → "
        f"{size(report.bytes.new)} ({growth:+,} bytes, {growth / report.bytes.old:+.1%})."
    )


def _sections(report: DiffReport) -> Iterator[_Section]:
    columns = ["Candidate", "Target", ">Registers"]
    added, dropped = (
        [
            [brief(c.kernel, c.params, report.varying), c.target, c.registers, size(c.bytes)]
            for c in group
        ]
        for group in (report.added, report.dropped)
    )
    recompiled = [
        [
            brief(c.kernel, c.params, report.varying),
            c.target,
            *map(_change, (c.registers, c.local, c.code_bytes)),
        ]
        for c in report.recompiled
    ]
    winners = [
        [
            describe_bucket(w.kernel, w.params, w.bucket),
            w.device,
            *("untuned" if tune is None else describe(tune) for tune in (w.old, w.new)),
        ]
        for w in report.winners
    ]
    tools = [
        [tool, *(v or "none" for v in versions)] for tool, versions in report.toolchain.items()
    ]
    hosted, whole = (
        [[c.name, *("none" if n is None else size(n) for n in (c.old, c.new))] for c in changes]
        for changes in (report.host_code, report.builds)
    )
    sections: list[_Section] = [
        ("Added", [*columns, ">Size"], added),
        ("Dropped", [*columns, ">Size"], dropped),
        ("Recompiled", [*columns, ">Spilled bytes", ">Code bytes"], recompiled),
        ("Winners", ["Bucket", "Device", "Old", "New"], winners),
        ("Rules", ["Kernel", "Key", "Old", "New"], [astuple(rule) for rule in report.rules]),
        ("Host code", ["Name", ">Old", ">New"], hosted),
        ("Builds", ["Name", ">Old", ">New"], whole),
        ("Inputs", ["Name", "Difference"], [astuple(change) for change in report.inputs]),
        ("Toolchain", ["Tool", "Old", "New"], tools),
    ]
    return (section for section in sections if section[2])


def _change(change: Change) -> str:
    return f"{change.new:,}" if change.old == change.new else f"{change.old:,} → {change.new:,}"


def _escape(text: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|~&#$!@])", r"\\\1", " ".join(str(text).split()))
