from kbundle.cli.render import counted, note, quote, say, short_path, with_builds
from kbundle.cli.render.replay import discarded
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
    alike: dict[tuple[str, str], list[str]] = {}
    for item in findings:
        run = f"{item.workload} on {item.device}"
        alike.setdefault((f"{item.file}:{item.line}", item.cause), []).append(run)
    for (place, cause), runs in alike.items():
        say(f"{place} ({', '.join(runs)})", label=label, color=color)
        quote(cause)
