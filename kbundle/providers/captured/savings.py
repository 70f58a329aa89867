"""Works out what a bundle spares production, and what production still does for itself."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from kbundle.hooks.table import owner_of
from kbundle.model.builds import distinct
from kbundle.model.captured import answers_alike
from kbundle.providers.captured.jobs import Compiled
from kbundle.providers.provider import Remaining, Saving
from kbundle.recording.journal import Entries, of_kind, uncaptured_in
from kbundle.recording.traces import Trace
from kbundle.toolkit import compile_times
from kbundle.toolkit.building import TOOL


def savings_of(trace: Trace, results: Sequence[Compiled]) -> Iterator[Saving]:
    """For each JIT, what one start of the workload would compile without the bundle."""
    asked = {use.specialization for use in trace.uses}
    times: defaultdict[str, list[float | None]] = defaultdict(list)
    for result in results:
        if result.call in asked and result.variant() and answers_alike(result.wanted, trace.device):
            times[owner_of(result.call.jit, result.call.kernel)].append(result.outcome.seconds)
    for build in trace.capture.builds if trace.capture else ():
        if build.tool == TOOL and build.files:
            times[TOOL].append(compile_times.recall(build.key))
    for jit, own in sorted(times.items()):
        seconds = round(sum(filter(None, own)), 3)
        yield Saving(trace.workload, trace.device.id, jit, len(own), seconds, own.count(None))


def remaining(entries: Entries) -> Iterator[Remaining]:
    """What the workloads compiled or traced and the bundle will not hold, by the key to change."""
    left = uncaptured_in(entries)
    lacks_key = {item.kernel for item in left if "host_code" in item.cause}
    builds = distinct(item["build"] for item in of_kind("build", entries))
    groups = [
        ("compile", lacks_key, "host_code"),
        ("compile", {item["kernel"] for item in of_kind("skipped", entries)}, "skip"),
        ("compile", {item.kernel for item in left} - lacks_key, None),
        ("trace", {item["name"] for item in of_kind("unkept", entries)}, "host_code"),
        ("trace", {build.name for build in builds if build.device and build.cause}, None),
    ]
    return (Remaining(work, sorted(names), key) for work, names, key in groups if names)
