from kbundle.cli.render import counted, note, quote, say, size
from kbundle.model.candidates import Candidate, brief, what_varies
from kbundle.model.errors import listing
from kbundle.pipeline.build import BuildReport
from kbundle.providers.provider import Rejection

_MESSAGES = 10


def render(report: BuildReport) -> None:
    alike: dict[str, list[Rejection]] = {}
    for rejection in report.failed:
        alike.setdefault(rejection.message, []).append(rejection)
    for number, (message, rejections) in enumerate(alike.items()):
        targets: dict[Candidate, list[str]] = {}
        for item in rejections:
            targets.setdefault(Candidate(item.kernel, item.params), []).append(str(item.target))
        varying = what_varies(targets)
        names = (
            f"{brief(item.kernel, item.params, varying)} for {' and '.join(found)}"
            for item, found in targets.items()
        )
        say(listing(names), label="Rejected", color="red" if report.error else "yellow")
        quote(message if number < _MESSAGES else message.partition("\n")[0])
    note(*report.notes)
    if report.error:
        return
    rejected = f", {len(report.failed)} rejected" if report.failed else ""
    ready = f", {report.ready:,} ready" if report.ready else ""
    built = counted(report.candidates - len(report.failed), "candidate")
    say(
        f"{built} for {', '.join(map(str, report.targets))}, "
        f"{size(report.cubin_bytes)} of cubins "
        f"({report.compiled:,} compiled, {report.cached:,} cached{ready}{rejected})",
        label="Built",
    )
