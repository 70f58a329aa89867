import shlex

from kbundle.cli.render import say
from kbundle.pipeline.init import InitReport


def render(report: InitReport) -> None:
    say(", ".join(map(str, report.files)), label="Wrote")
    say(shlex.join(["kbundle", "ship", str(report.folder)]), label="Next")
