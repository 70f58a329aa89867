from kbundle.cli.render import say, size
from kbundle.pipeline.cache import CacheReport


def render(report: CacheReport) -> None:
    if report.removed:
        say(f"{report.removed:,} entries, {size(report.freed)}", label="Removed")
    usage = f"{report.entries:,} entries, {size(report.bytes)} of {size(report.max_size)}"
    say(f"{report.folder}: {usage}", label="Cache")
