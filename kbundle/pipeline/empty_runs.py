"""Decides whether a workload that launched nothing is an error or only a warning."""

from collections.abc import Sequence

from kbundle.bundle.reader import Bundle
from kbundle.model.warning import warning
from kbundle.pipeline.running import Run


def has_working_peer(run: Run, runs: Sequence[Run]) -> bool:
    """Whether another workload launched something on the same device."""
    return any(other.device == run.device and not other.failure for other in runs)


def launched_when_shipped(run: Run, bundle: Bundle) -> bool:
    """Whether the bundle keeps a kernel for this run, which then should have launched it."""
    label = f"{run.workload.name} on "
    reasons = {reason for variant in bundle.variants() for reason in variant.kept_by}
    if run.device:
        return label + run.device.id in reasons
    return any(reason.startswith(label) for reason in reasons)


def warning_of(run: Run) -> str:
    assert run.failure is not None
    text = f"{run.failure}\nIf it is meant to launch nothing, you can remove it from the recipe."
    return warning("launched-nothing", text)
