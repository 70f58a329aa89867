from collections.abc import Mapping
from itertools import islice

from kbundle.cli.render import counted, say, short_path, size, table, with_builds
from kbundle.model.candidates import brief, what_varies
from kbundle.pipeline.inspection import ExtractReport, InspectReport, ListedBuilds, VerifyReport

WHOLE = ("Shipped whole", "Kind", ">Builds", ">Kernels", ">Launched", ">Size", ">Unpacked")
_ROWS = 200
_BAR = 28
_CONSENT = "which runs only under --host-code"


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
        case InspectReport():
            _inspect(report)


def _inspect(report: InspectReport) -> None:
    shipped = f"{len(report.candidates):,} of {counted(sum(report.built.values()), 'candidate')}"
    shipped += f" in {counted(report.modules, 'module')}"
    shipped = with_builds(shipped, len(report.candidates), sum(b.builds for b in report.builds))
    unpacked = report.cubin_bytes + sum(item.unpacked_bytes for item in report.builds)
    say(
        f"{report.name}: {shipped}, {size(report.bytes)} ({size(unpacked)} unpacked)",
        label="Bundle",
    )
    if tools := [f"{tool} {version}" for tool, version in report.toolchain.items()]:
        say(", ".join(tools), label="Tools")

    varying = what_varies(report.candidates)
    if report.candidates:
        _candidates(report, varying)
    if report.builds:
        say()
        table(WHOLE, map(whole_row, report.builds[:_ROWS]))
        _more(len(report.builds))
    if hosted := report.host_code:
        say()
        rows = ([h.name, h.jit, ", ".join(h.devices), h.entries, size(h.bytes)] for h in hosted)
        table(
            [f"Host code, {_CONSENT}", "JIT", "Devices", ">Entries", ">Size"], islice(rows, _ROWS)
        )
        _more(len(hosted))
    if spilling := [item for item in report.candidates if item.local]:
        say()
        for item in spilling[:_ROWS]:
            cause = f"spills to {item.local} bytes of local memory for each thread"
            name = brief(item.kernel, item.params, varying)
            say(f"{name} for {item.target} {cause}", label="Spill", color="yellow")
        _more(len(spilling))


def _candidates(report: InspectReport, varying: Mapping[str, list[str]]) -> None:
    largest = sorted(report.sizes, key=lambda item: -item.bytes)
    say()
    table(
        ["Kernel", "Target", ">Candidates", ">Size", ""],
        (
            [s.kernel, s.target, s.candidates, size(s.bytes), _bar(s.bytes, largest[0].bytes)]
            for s in largest[:_ROWS]
        ),
    )
    _more(len(largest))
    say()
    table(
        ["Candidate", "Target", ">Registers", ">Shared", "Hash"],
        (
            [brief(c.kernel, c.params, varying), c.target, c.registers, c.shared, c.hash]
            for c in report.candidates[:_ROWS]
        ),
    )
    _more(len(report.candidates))


def whole_row(item: ListedBuilds) -> list[object]:
    counts = item.builds, item.kernels or "", "" if item.launched is None else item.launched
    return [item.name, ", ".join(item.kinds), *counts, size(item.bytes), size(item.unpacked_bytes)]


def _bar(value: int, most: int) -> str:
    whole, eighths = divmod(max(round(8 * _BAR * value / max(most, 1)), 1), 8)
    return "█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()


def _more(count: int) -> None:
    if count > _ROWS:
        say(f"... and {count - _ROWS:,} more. --json lists them all.")
