"""Writes the page of `inspect --html`, which has no script and fetches nothing."""

import html
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from string import Template

from kbundle.cli.render import counted, size
from kbundle.cli.render.inspection import WHOLE, whole_row
from kbundle.cli.render.overview import NOT_RECORDED, by_cause, devices_of, package_table
from kbundle.model.candidates import describe
from kbundle.model.errors import UsageError
from kbundle.pipeline.inspection import InspectReport
from kbundle.system.files import write_file


class _Markup(str):
    """Text that is HTML already. Everything else is escaped on its way into a tag."""

    __slots__ = ()


def write_page(report: InspectReport, path: Path) -> None:
    if path.exists() and path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--html: {path} exists and is not a page.", "Name a .html file.")
    template = Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    tools = ", ".join(f"{tool} {version}" for tool, version in report.toolchain.items())
    page = template.substitute(
        name=html.escape(report.name),
        tools=html.escape(tools),
        figures=_figures(report),
        devices=html.escape(devices_of(report.summary)),
        packages=_table(*package_table(report.summary.packages)),
        left_out=_left_out(report),
        shipped=_shipped(report),
        sizes=_sizes(report),
        coverage=_coverage(report),
        tuning=_tuning(report),
        candidates=_candidates(report),
    )
    write_file(path, page.encode(errors="replace"))


def _figures(report: InspectReport) -> _Markup:
    figures = {
        "candidates compiled": f"{sum(report.built.values()):,}",
        "candidates shipped": f"{len(report.candidates):,}",
        f"on disk, {size(report.cubin_bytes)} unpacked": size(report.bytes),
        "buckets tuned": f"{len(report.winners):,}",
    }
    return _join(_tag("div", _tag("b", value), label) for label, value in figures.items())


def _left_out(report: InspectReport) -> _Markup:
    groups = by_cause(report.summary.left_out)
    rows = ([label, ", ".join(names), cause] for (label, cause), names in groups.items())
    listed = _table(["Kind", "Names", "Cause"], rows) if groups else _tag("p", "Nothing is listed.")
    return listed if report.summary.records_uncaptured else _join([listed, _tag("p", NOT_RECORDED)])


def _shipped(report: InspectReport) -> _Markup:
    shipped = Counter(item.kernel for item in report.candidates)
    most = max(report.built.values(), default=0)
    rows = (
        [kernel, f"{built:,}", f"{shipped[kernel]:,}", _bar(shipped[kernel], most, behind=built)]
        for kernel, built in sorted(report.built.items(), key=lambda item: -item[1])
    )
    return _table(["Kernel", ">Compiled", ">Shipped", ""], rows)


def _sizes(report: InspectReport) -> _Markup:
    largest = sorted(report.sizes, key=lambda item: -item.bytes)
    rows = (
        [s.kernel, s.target, s.candidates, size(s.bytes), _bar(s.bytes, largest[0].bytes)]
        for s in largest
    )
    kernels = _table(["Kernel", "Target", ">Candidates", ">Size", ""], rows)
    whole = _table(WHOLE, map(whole_row, report.builds))
    return _join([kernels, whole] if report.builds else [kernels])


def _coverage(report: InspectReport) -> _Markup:
    if not report.pruned:
        return _tag("p", "This is a build. Only a shipped bundle knows what launches what.")
    counts = Counter((item.kernel, reason) for item in report.candidates for reason in item.kept_by)
    reasons = sorted({reason for _, reason in counts})
    rows = ([kernel, *(counts[kernel, r] or "·" for r in reasons)] for kernel in report.built)
    return _table(["Kernel", *(f">{reason}" for reason in reasons)], rows)


def _tuning(report: InspectReport) -> _Markup:
    if not report.winners:
        return _tag("p", "Nothing is tuned: every call takes its first valid candidate.")
    rows = (
        [
            won.subject,
            won.device,
            describe(won.tune),
            *("·" if time is None else f"{time:.1f}" for time in (won.time_us, won.default_us)),
            f"{won.default_us / won.time_us:.2f}x" if won.time_us and won.default_us else "·",
        ]
        for won in report.winners
    )
    return _table(["Bucket", "Device", "Winner", ">Time, µs", ">Default, µs", ">Gain"], rows)


def _candidates(report: InspectReport) -> _Markup:
    rows = (
        [
            item.name,
            item.target,
            item.registers,
            item.shared,
            _tag("mark", f"{item.local} B") if item.local else "·",
            _tag("code", item.hash),
        ]
        for item in report.candidates
    )
    spills = sum(1 for item in report.candidates if item.local)
    summary = f"{counted(len(report.candidates), 'candidate')}, {spills or 'none'} with spills"
    listed = _table(["Candidate", "Target", ">Registers", ">Shared", ">Spill", "Hash"], rows)
    return _tag("details", _tag("summary", summary), listed)


def _bar(value: int, most: int, behind: int = 0) -> _Markup:
    layers = ((n, kind) for n, kind in ((behind, "behind"), (value, "front")) if n)
    spans = (f'<i class="{kind}" style="width:{n / max(most, 1):.1%}"></i>' for n, kind in layers)
    return _Markup(f'<div class="bar">{"".join(spans)}</div>')


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> _Markup:
    """Make an HTML table. A heading that starts with ">" aligns its column to the right."""
    kinds = ["number" if heading.startswith(">") else "" for heading in headings]

    def row(tag: str, cells: Iterable[object]) -> _Markup:
        return _tag("tr", *(_tag(tag, c, kind=k) for c, k in zip(cells, kinds, strict=True)))

    head = row("th", (heading.removeprefix(">") for heading in headings))
    body = _join(row("td", cells) for cells in rows)
    return _tag("div", _tag("table", _tag("thead", head), _tag("tbody", body)), kind="scroll")


def _tag(name: str, *children: object, kind: str = "") -> _Markup:
    attribute = f' class="{kind}"' if kind else ""
    return _Markup(f"<{name}{attribute}>{_join(children)}</{name}>")


def _join(parts: Iterable[object]) -> _Markup:
    return _Markup("".join(p if isinstance(p, _Markup) else html.escape(str(p)) for p in parts))
