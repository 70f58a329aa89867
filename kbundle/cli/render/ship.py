from dataclasses import replace

from kbundle.cli.render import build, check, prune, replay
from kbundle.pipeline.ship import ShipReport


def render(report: ShipReport) -> None:
    if report.build.candidates or not (report.replay and report.replay.builds):
        build.render(report.build)
    if report.tune:
        from kbundle.cli.render import tune  # It imports the tuner, which most runs do not need.

        tune.render(report.tune)
    # The check runs the same workloads, so it drops the same files.
    checked = report.check and replace(report.check, discarded=[])
    for stage, part in ((replay, report.replay), (prune, report.prune), (check, checked)):
        if part:
            stage.render(part)
