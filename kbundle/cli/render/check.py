from kbundle.cli.render import counted, note, quote, say, short_path, with_builds
from kbundle.cli.render.replay import discarded
from kbundle.model.errors import listing
from kbundle.pipeline.check import CheckReport, Finding


def render(report: CheckReport) -> None:
    _list("Miss", report.misses)
    _list("Changed", report.changed)
    _list("Inexact", report.approximate, "yellow")
    _list("Traced", report.traced, "yellow")
    note(*report.notes)
    discarded(report.discarded)
    if not report.error:
        served = with_builds(counted(report.launches, "launch"), report.launches, report.builds)
        say(
            f"{short_path(report.bundle)} serves {served} in "
            f"{counted(report.runs, 'run')}, with no miss",
            label="Checked",
        )


def _list(label: str, findings: list[Finding], color: str = "red") -> None:
    alike: dict[tuple[str, str], list[Finding]] = {}
    for item in findings:
        alike.setdefault((f"{item.file}:{item.line}", item.cause), []).append(item)
    for (place, cause), items in alike.items():
        runs = dict.fromkeys(f"{item.workload} on {item.device}" for item in items)
        say(f"{place} ({', '.join(runs)})", label=label, color=color)
        callers = {f"{i.caller_file}:{i.caller_line}": None for i in items if i.caller_file}
        if callers:
            quote(f"Called from {listing(callers, most=4)}")
        quote(cause)
