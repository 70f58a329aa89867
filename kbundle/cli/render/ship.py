from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from kbundle.cli.render import build, check, counted, duration, prune, quote, replay, say
from kbundle.hooks.table import title_of
from kbundle.model.errors import listing
from kbundle.model.warning import split_warning
from kbundle.pipeline.ship import ShipReport
from kbundle.providers.provider import Remaining, Saving

_FIXES = {
    "host_code": "To ship that too, add `host_code = true` to [capture].",
    "skip": "To ship that too, take it out of `skip`.",
    None: "No key removes that, and a warning above says why.",
}


def render(report: ShipReport) -> None:
    if report.build.candidates or not (report.replay and report.replay.builds):
        build.render(report.build)
    if report.tune:
        from kbundle.cli.render import tune  # It imports the tuner, which most runs do not need.

        tune.render(report.tune)
    # The check runs the same workloads, so it drops the same files.
    checked = report.check and replace(report.check, discarded=[])
    warned: set[str] = set()
    for stage, part in ((replay, report.replay), (prune, report.prune), (check, checked)):
        if part:
            # A later stage may find again what an earlier one has warned of.
            notes = [note for note in part.notes if split_warning(note)[0] not in warned]
            warned |= {split_warning(note)[0] for note in notes} - {""}
            stage.render(replace(part, notes=notes))
    if report.prune and report.replay and report.prune.savings and not report.error:
        _savings(report.prune.savings)
        _remaining(report.replay.remaining)
        if any(saving.jit == "inductor" for saving in report.prune.savings):
            say("Dynamo still traces the Python of each compiled function.", label="Remains")


def _savings(savings: Sequence[Saving]) -> None:
    for (workload, device), group in groupby(savings, lambda item: (item.workload, item.device)):
        own = sorted(group, key=lambda item: -item.seconds)
        total = duration(sum(item.seconds for item in own))
        say(f"{total} of compiling at each start of {workload} on {device}", label="Saves")
        for item in own:
            noun = "build" if item.jit == "nvcc" else "candidate"
            untimed = f" ({item.untimed} not timed on this machine)" if item.untimed else ""
            work = f"{duration(item.seconds)} for {counted(item.compiles, noun)}{untimed}"
            quote(f"     {title_of(item.jit)}: {work}")


def _remaining(remaining: Sequence[Remaining]) -> None:
    if not any(item.work == "compile" for item in remaining):
        say("No kernel is left for production to compile, in these workloads.", label="Remains")
    for item in remaining:
        text = f"Production still {item.work}s {listing(item.names, most=3)}. {_FIXES[item.key]}"
        say(text, label="Remains", color="yellow")
