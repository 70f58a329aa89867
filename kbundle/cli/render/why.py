from kbundle.cli.render import counted
from kbundle.cli.render.columns import indented, paragraph
from kbundle.model.candidates import Candidate, brief, describe, what_varies
from kbundle.model.errors import listing
from kbundle.pipeline.why import WhyReport


def render(report: WhyReport) -> None:
    for cause in report.uncaptured:
        paragraph(f"{report.kernel} is not captured, so production compiles it: {cause}")
    for build in report.builds:
        made = listing(build.artifacts)
        if build.cause:
            made = f"is {'traced' if build.device else 'left out'}, since {build.cause}"
        paragraph(f"{report.kernel}{f' on {build.device}' if build.device else ''}: {made}")
        if build.launched is not None:
            launched = f"{len(build.launched)} of its {counted(build.kernels, 'kernel')}"
            indented(
                f"The workloads launch {launched}: {listing(build.launched, most=4) or 'none'}"
            )
        if build.difference:
            indented(f"Compared with the most similar build above, {build.difference}")
    if (report.builds or report.uncaptured) and not report.built:
        return
    if report.choices:
        for choice in report.choices:
            chosen = "a race" if choice.config is None else describe(choice.config)
            state = "tuned" if choice.tuned else "untuned"
            paragraph(f"({describe(choice.bucket)}) on {choice.device}: {chosen} ({state})")
        paragraph(f"{report.kernel} chooses among kernels that have other names", label="Shipped")
        return
    varying = what_varies(Candidate(report.kernel, item.params) for item in report.candidates)
    for item in report.candidates:
        paragraph(f"{brief(report.kernel, item.params, varying)} for {item.target}")
        for reason in item.kept_by:
            indented(reason)
        if item.wins:
            buckets = (f"({describe(won.bucket)}) on {won.device}" for won in item.wins)
            indented(f"the tuned winner of {listing(buckets, most=4)}")
    unwanted = "" if report.candidates else ": no workload launches it and no rule keeps it"
    if not report.built:
        unwanted = ": the compiler rejected it, and `kbundle build` shows why"
    built = counted(report.built, "candidate")
    paragraph(f"{len(report.candidates)} of {built} of {report.kernel}{unwanted}", label="Shipped")
