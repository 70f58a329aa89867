from kbundle.cli.render import counted, note, say, short_path, table
from kbundle.model.candidates import bucket_order, describe, describe_bucket, spell
from kbundle.pipeline.tuning_file import TuningFileReport
from kbundle.tuning.records import Result


def render(report: TuningFileReport) -> None:
    winners(report.results)
    note(*report.notes)
    change = f"{counted(len(report.results), 'result')} added, {report.removed} dropped"
    say(f"{short_path(report.tuning)}: {change}", label="Tuning")


def winners(results: list[Result]) -> None:
    """Print a table for each kernel, `params` and device, since whole names would not fit a row."""
    groups: dict[str, list[Result]] = {}
    for result in results:
        title = f"{describe_bucket(result.kernel, result.params, {})} on {result.device.id}"
        keys = f", by {', '.join(result.tune_by)}" if result.tune_by else ""
        groups.setdefault(title + keys, []).append(result)
    for title, group in sorted(groups.items()):
        say(title, color="cyan")
        rows = map(_row, sorted(group, key=lambda result: bucket_order(result.bucket)))
        table(["Bucket", "Winner", ">Time, us", ">Default", ">Gain"], rows)
        say()


def _row(result: Result) -> list[str]:
    winner, default = result.winner, result.default
    spread = "" if winner.spread_us is None else f" ± {winner.spread_us:.1f}"
    return [
        ", ".join(map(spell, result.bucket)) or "any",
        describe(winner.tune),
        f"{winner.time_us:.1f}{spread}",
        f"{default.time_us:.1f}" if default else "-",
        f"{result.gain:.2f}x" if result.gain else "-",
    ]
