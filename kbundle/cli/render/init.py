import shlex

from kbundle.cli.render import note, say
from kbundle.pipeline.init import InitReport


def render(report: InitReport) -> None:
    say(", ".join(map(str, report.files)), label="Wrote")
    note(*report.notes)
    say(shlex.join(["kbundle", "ship", str(report.folder)]), label="Next")
