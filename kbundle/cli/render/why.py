from kbundle.cli.render import counted, quote, say
from kbundle.model.candidates import Candidate, brief, describe, what_varies
from kbundle.model.errors import listing
from kbundle.pipeline.why import WhyReport


def render(report: WhyReport) -> None:
    for build in report.builds:
        made = listing(build.artifacts)
        if build.cause:
            made = f"is {'traced' if build.device else 'left out'}, since {build.cause}"
        say(f"{report.kernel}{f' on {build.device}' if build.device else ''}: {made}")
        if build.launched is not None:
            launched = f"{len(build.launched)} of its {counted(build.kernels, 'kernel')}"
            quote(f"The workloads launch {launched}: {listing(build.launched, most=4) or 'none'}")
        if build.difference:
            quote(f"Beside the nearest of its kind above, {build.difference}")
    if report.builds and not report.built:
        return
    if report.choices:
        for choice in report.choices:
            chosen = "a race" if choice.config is None else describe(choice.config)
            state = "tuned" if choice.tuned else "untuned"
            say(f"({describe(choice.bucket)}) on {choice.device}: {chosen} ({state})")
        say(f"{report.kernel} chooses among kernels that have other names", label="Shipped")
        return
    varying = what_varies(Candidate(report.kernel, item.params) for item in report.candidates)
    for item in report.candidates:
        say(f"{brief(report.kernel, item.params, varying)} for {item.target}")
        for reason in item.kept_by:
            quote(reason)
        if item.wins:
            buckets = (f"({describe(won.bucket)}) on {won.device}" for won in item.wins)
            quote(f"the tuned winner of {listing(buckets, most=4)}")
    unwanted = "" if report.candidates else ": no workload launches it and no rule keeps it"
    if not report.built:
        unwanted = ": the compiler rejected it, and `kbundle build` shows why"
    built = counted(report.built, "candidate")
    say(f"{len(report.candidates)} of {built} of {report.kernel}{unwanted}", label="Shipped")
