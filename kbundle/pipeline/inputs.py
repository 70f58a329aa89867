"""The labelled inputs of a bundle's builds, by which `why` and `diff` say what differs."""

from collections import defaultdict

from kbundle.bundle.reader import Bundle
from kbundle.model.builds import Inputs


def by_name(bundle: Bundle) -> dict[str, list[Inputs]]:
    """Those of each piece of host code, and of each captured kernel's definitions."""
    found = defaultdict(list)
    for build in (build for build in bundle.builds if build.device):
        found[build.name].append(bundle.with_inputs(build).facts)
    made = (variant.specialization for variant in bundle.variants(tags=["specialization"]))
    for jit, kernel, key in {(s.jit, s.kernel, s.definitions.digest): None for s in made if s}:
        found[kernel] += bundle.inputs(jit, kernel, key).values()
    return found
