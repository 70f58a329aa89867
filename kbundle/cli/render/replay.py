from kbundle.cli.render import counted, note, quote, say, short_path, with_builds
from kbundle.model.errors import listing
from kbundle.pipeline.replay import ReplayReport


def render(report: ReplayReport) -> None:
    launches = counted(sum(trace.launches for trace in report.traces), "launch")
    launched = f"{counted(report.candidates, 'candidate')}, in {launches}"
    say(with_builds(launched, report.candidates, report.builds), label="Launched")
    for trace in report.traces:
        counts = f"{counted(trace.candidates, 'candidate')}, {counted(trace.launches, 'launch')}"
        counts = with_builds(counts, trace.candidates, trace.builds)
        quote(f"     {trace.workload} on {trace.device}: {counts}")
    for path in report.removed:
        note(f"Removed {short_path(path)}: the recipe no longer has that workload or device.")
    note(*report.notes)
    discarded(report.discarded)


def discarded(paths: list[str]) -> None:
    if paths:
        note(
            f"The dry run's changes to {counted(len(paths), 'file')} were thrown away, since its "
            f"results are made up: {listing(paths, most=3)}. `writes` can keep logs and reports."
        )
