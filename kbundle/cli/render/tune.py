from kbundle.cli.render import counted, note, say, short_path
from kbundle.cli.render.tuning_file import winners
from kbundle.model.candidates import describe
from kbundle.pipeline.tune import TuneReport


def render(report: TuneReport) -> None:
    winners(report.results)
    reasons: dict[str, str] = {}
    for result in report.results:
        for item in result.disqualified:
            name = f"{result.kernel}({describe({**result.params, **item.tune})})"
            reasons.setdefault(name, item.reason)
    for name, reason in reasons.items():
        say(f"{name} was disqualified: {reason}", label="Out", color="yellow")
    note(*report.notes)
    restarts = f", {counted(report.restarts, 'restart')}" if report.restarts else ""
    say(
        f"{counted(len(report.results), 'bucket')} into {short_path(report.tuning)} "
        f"({report.kept} from earlier{restarts})",
        label="Tuned",
    )
