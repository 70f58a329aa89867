from kbundle.cli.render import counted, note, say, short_path, size, with_builds
from kbundle.model.errors import listing
from kbundle.model.warning import warning
from kbundle.pipeline.prune import PruneReport


def render(report: PruneReport) -> None:
    if not report.error:
        kept = f"{report.candidates:,} of {counted(report.built, 'candidate')}"
        say(
            f"{with_builds(kept, report.candidates, report.builds)} in "
            f"{short_path(report.bundle)}, {size(report.bytes)} "
            f"({size(report.cubin_bytes + report.build_bytes)} unpacked)",
            label="Shipped",
        )
    if report.stale:
        text = (
            f"{counted(len(report.stale), 'stale winner')}, whose machine code has changed since "
            f"the race: {listing(map(str, report.stale), most=3)}. Run `kbundle tune`."
        )
        note(warning("stale-winner", text))
    note(*report.notes)
