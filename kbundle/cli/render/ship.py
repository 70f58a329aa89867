from kbundle.cli.render import build, check, prune, replay
from kbundle.pipeline.ship import ShipReport


def render(report: ShipReport) -> None:
    build.render(report.build)
    if report.tune:
        from kbundle.cli.render import tune  # It imports the tuner, which most runs do not need.

        tune.render(report.tune)
    if report.replay:
        replay.render(report.replay)
    if report.prune:
        prune.render(report.prune)
    if report.check:
        check.render(report.check)
