from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from kbundle.cli.render import counted, say, short_path, size, with_builds
from kbundle.cli.render.columns import indented, narrow_table, paragraph
from kbundle.cli.render.overview import NOT_RECORDED, by_cause, devices_of, package_table
from kbundle.model.candidates import abridged, what_varies
from kbundle.pipeline.inspection import (
    ExtractReport,
    InspectReport,
    Listed,
    ListedBuilds,
    VerifyReport,
)
from kbundle.pipeline.left_out import LeftOut

WHOLE = ("Shipped whole", "Kind", ">Builds", ">Kernels", ">Launched", ">Size", ">Unpacked")
_CONSENT = "which runs only under --host-code"
_BAR = 16
_MOST_PACKAGES, _MOST_LARGEST, _MOST_CAUSES, _MOST_NAMES = 12, 5, 3, 3
_LONGEST_NAME, _LONGEST_CAUSE = 68, 180
"""These limits keep the summary short. The details are never cut."""


def render(report: InspectReport | VerifyReport | ExtractReport) -> None:
    match report:
        case VerifyReport():
            say(f"{short_path(report.bundle)}, {size(report.bytes)}, is whole", label="Verified")
            say(report.sha256, label="SHA-256")
            if report.host_code_bytes:
                say(f"{size(report.host_code_bytes)}, {_CONSENT}", label="Host code")
        case ExtractReport():
            for file in report.files:
                say(file)
        case InspectReport(matching=None):
            _overview(report, _MOST_PACKAGES)
            _highlights(report)
        case InspectReport():
            if not report.matching:
                _overview(report, len(report.summary.packages))
                say()
            _details(report)


def whole_row(item: ListedBuilds) -> list[object]:
    counts = item.builds, item.kernels or "", "" if item.launched is None else item.launched
    return [item.name, ", ".join(item.kinds), *counts, size(item.bytes), size(item.unpacked_bytes)]


def _overview(report: InspectReport, most_packages: int) -> None:
    shipped = f"{len(report.candidates):,} of {counted(sum(report.built.values()), 'candidate')}"
    shipped = with_builds(shipped, len(report.candidates), sum(b.builds for b in report.builds))
    unpacked = report.cubin_bytes + sum(item.unpacked_bytes for item in report.builds)
    sizes = f"{size(report.bytes)} ({size(unpacked)} of kernels unpacked)"
    paragraph(f"{report.name}: {shipped}, {sizes}", label="Bundle")
    paragraph(devices_of(report.summary), label="Devices")
    if releases := [f"{tool} {version}" for tool, version in report.toolchain.items()]:
        paragraph(", ".join(releases), label="Releases")
    if report.host_code_bytes:
        paragraph(f"{size(report.host_code_bytes)} of host code, {_CONSENT}", label="Host")
    if packages := report.summary.packages:
        say()
        narrow_table(*package_table(packages[:most_packages]))
        if len(packages) > most_packages:
            say(f"... and {counted(len(packages) - most_packages, 'smaller package')}")


def _highlights(report: InspectReport) -> None:
    say()
    _left_out_in_brief(report)
    if spilling := list(dict.fromkeys(item.kernel for item in report.candidates if item.local)):
        count = counted(len(spilling), "kernel")
        paragraph(f"to local memory in {count}: {_few(spilling)}", label="Spills", color="yellow")
    _largest(report)
    say()
    say("A candidate is a kernel compiled with one set of parameters, for one target.")
    say("For details, add part of a name to this command, or --all.")


def _left_out_in_brief(report: InspectReport) -> None:
    summary, lines = report.summary, []
    causes: Counter[str] = Counter()
    for (label, cause), names in by_cause(summary.left_out).items():
        causes[label] += 1
        if causes[label] <= _MOST_CAUSES:
            lines.append(f"{label}: {_few(names)}: {_cut(cause, _LONGEST_CAUSE)}")
    if more := causes.total() - len(lines):
        lines.append(f"... and more, for {counted(more, 'other cause')}")
    if not summary.records_uncaptured:
        lines.append(NOT_RECORDED)
    if not summary.left_out:
        paragraph(
            " ".join(["nothing is listed.", *lines]) if lines else "nothing", label="Left out"
        )
        return
    say("Left out", color="yellow")
    for line in lines:
        indented(line, by=2)


def _largest(report: InspectReport) -> None:
    sizes: Counter[str] = Counter()
    for kernel in report.sizes:
        sizes[kernel.kernel] += kernel.bytes
    # A shared library is listed both as a build and as host code.
    hosted = {item.name: item.bytes for item in report.host_code}
    sizes.update(hosted | {item.name: item.bytes for item in report.builds})
    if len(largest := sizes.most_common(_MOST_LARGEST)) > 1:
        most = largest[0][1]
        rows = ([_cut(name, _LONGEST_NAME), size(own), _bar(own, most)] for name, own in largest)
        say()
        narrow_table(["Largest", ">Size", ""], rows)


def _details(report: InspectReport) -> None:
    varying, by_kernel = what_varies(report.candidates), defaultdict(list)
    for item in report.candidates:
        by_kernel[item.kernel].append(item)
    for kernel, candidates in by_kernel.items():
        _kernel(kernel, candidates, varying)
    # The others that have no candidate were left out, and are listed as such below.
    explained = {*by_kernel, *(item.name for item in report.summary.left_out)}
    for name in (name for name in report.built if name not in explained):
        paragraph(f"{name} chooses among kernels that have other names", label="Choice")
    if report.builds:
        say()
        narrow_table(WHOLE, map(whole_row, report.builds))
    if hosted := report.host_code:
        say()
        rows = ([h.name, h.jit, ", ".join(h.devices), h.entries, size(h.bytes)] for h in hosted)
        narrow_table([f"Host code, {_CONSENT}", "JIT", "Devices", ">Entries", ">Size"], rows)
    _left_out_in_full(report.summary.left_out)
    if not (report.matching or report.summary.records_uncaptured):
        say()
        say(NOT_RECORDED)


def _kernel(name: str, candidates: list[Listed], varying: Mapping[str, list[str]]) -> None:
    sizes: Counter[str] = Counter()
    for item in candidates:
        sizes[str(item.target)] += item.bytes
    by_target = ", ".join(f"{size(own)} for {target}" for target, own in sizes.items())
    paragraph(f"{name}: {counted(len(candidates), 'candidate')}, {by_target}", label="Kernel")
    for item in candidates:
        indented(f"{item.target}: {abridged(item.params, varying[name]) or 'no parameters'}")
        resources = f"{counted(item.registers, 'register')}, {item.shared} bytes of shared memory"
        indented(f"{resources}, hash {item.hash}", by=8)
        if item.local:
            indented(f"spills to {item.local} bytes of local memory for each thread", by=8)


def _left_out_in_full(items: Iterable[LeftOut]) -> None:
    for (label, cause), names in by_cause(items).items():
        say()
        paragraph(f"{label}: {cause}", label="Left out", color="yellow")
        for name in names:
            indented(name)


def _few(names: Sequence[str]) -> str:
    shown = ", ".join(_cut(name, _LONGEST_NAME) for name in names[:_MOST_NAMES])
    return shown + (f" and {len(names) - _MOST_NAMES:,} more" if names[_MOST_NAMES:] else "")


def _cut(text: str, longest: int) -> str:
    """Drop the middle of a long text. Generated names differ at their ends."""
    if len(text) <= longest:
        return text
    tail = longest // 3
    return f"{text[: longest - tail - 3]}...{text[-tail:]}"


def _bar(value: int, most: int) -> str:
    whole, eighths = divmod(max(round(8 * _BAR * value / max(most, 1)), 1), 8)
    return "█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()
