from kbundle.cli.render import counted, near, note, say, table
from kbundle.model.candidates import describe
from kbundle.pipeline.tuning_file import TuningFileReport
from kbundle.tuning.records import Result


def render(report: TuningFileReport) -> None:
    winners(report.results)
    for text in report.notes:
        note(text)
    change = f"{counted(len(report.results), 'result')} added, {report.removed} dropped"
    say(f"{near(report.tuning)}: {change}", label="Tuning")


def winners(results: list[Result]) -> None:
    if results:
        table(["Bucket", "Device", "Winner", ">Time, us", ">Default", ">Gain"], map(_row, results))


def _row(result: Result) -> list[str]:
    winner, default = result.winner, result.default
    spread = "" if winner.spread_us is None else f" ± {winner.spread_us:.1f}"
    return [
        result.subject,
        result.device.id,
        describe(winner.tune),
        f"{winner.time_us:.1f}{spread}",
        f"{default.time_us:.1f}" if default else "-",
        f"{result.gain:.2f}x" if result.gain else "-",
    ]
