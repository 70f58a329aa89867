from kbundle.cli.terminal import show
from kbundle.pipeline.ship import ShipReport


def render(report: ShipReport) -> None:
    for stage in (report.build, report.tune, report.replay, report.prune, report.check):
        if stage:
            show(stage)
