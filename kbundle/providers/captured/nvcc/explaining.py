"""Says why a bundle does not serve a build, by what differs from the nearest that it has."""

import json
from collections.abc import Iterable

from kbundle.bundle.reader import Bundle
from kbundle.model.builds import Build, from_nearest
from kbundle.model.errors import KernelMissingError, listing
from kbundle.providers.captured.nvcc.stocking import products
from kbundle.system.versions import ABSENT
from kbundle.toolkit import loading
from kbundle.toolkit.reads import States, changes
from kbundle.toolkit.request import Request

_CONSENT = "If you trust the bundle, pass --host-code or host_code=True."


def matching(bundle: Bundle, request: Request, states: States) -> dict[str, list[str]]:
    """By the `variant` of each build for this request, what has changed of all that it read."""
    same = (build for build in products(bundle.builds) if build.key == request.key)
    return {b.variant: [*changes(json.loads(b.read("manifest")), request, states)] for b in same}


def fitting(builds: Iterable[Build], request: Request, same: dict[str, list[str]]) -> Build | None:
    """`same` is what `matching` gave."""
    return next((b for b in builds if b.key == request.key and not same[b.variant]), None)


def why_missed(
    bundle: Bundle, asked: Build, request: Request, states: States
) -> KernelMissingError:
    same = matching(bundle, request, states)
    builds = products(bundle.builds)
    named = [b for b in builds if (b.key == asked.key if same else b.name == asked.name)]
    subject, fix = f"{bundle.label} lacks this build of {asked.name}", "Run `kbundle ship`."
    if not named:
        cause = f"{bundle.label} has no {asked.name}, since no workload built it.\n"
        return KernelMissingError(cause, "Have a workload use it, then run `kbundle ship`.")
    nearest = min(named, key=lambda build: len(same.get(build.variant, ())))
    # This Python need not be the program's, so that it has no torch says nothing.
    unmet = loading.unmet(nearest.environment)
    unmet = [text for text in unmet if not (text.startswith("torch") and ABSENT in text)]
    if same and not same[nearest.variant]:
        if unmet:
            cause = f"{bundle.label} has {asked.name}, which this machine cannot load"
            return KernelMissingError(
                f"{cause}: {listing(unmet)}.\n", "Ship on a machine like this one."
            )
        return KernelMissingError(
            f"{bundle.label} has {asked.name}, which is host code.\n", _CONSENT
        )
    if same:
        return KernelMissingError(
            f"{subject}: {listing([*unmet, *same[nearest.variant]], most=4)}.\n", fix
        )
    difference = from_nearest((bundle.with_inputs(build).inputs for build in named), asked.inputs)
    found = [*unmet, difference or "the order of its flags or files differs"]
    return KernelMissingError(
        f"{subject}: {', '.join(found)}.\n", "Have a workload build it, then run `kbundle ship`."
    )
