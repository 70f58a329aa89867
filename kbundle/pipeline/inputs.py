"""The labelled inputs of a bundle's builds, by which `why` and `diff` say what differs."""

import json
from collections import defaultdict

from kbundle.bundle.reader import Bundle
from kbundle.model.builds import Build, Inputs, hidden


def by_name(bundle: Bundle) -> dict[str, list[Inputs]]:
    """Return the inputs of each piece of host code, and of each captured kernel's definitions."""
    found = defaultdict(list)
    for build in (build for build in bundle.builds if build.device or build.files):
        found[build.name].append(facts(bundle, build))
    made = (variant.specialization for variant in bundle.variants(tags=["specialization"]))
    for jit, kernel, key in {(s.jit, s.kernel, s.definitions.digest): None for s in made if s}:
        found[kernel] += bundle.inputs(jit, kernel, key).values()
    return found


def facts(bundle: Bundle, build: Build) -> Inputs:
    """Return a build's inputs, with any files and variables that its compiler is known to read."""
    found, files = {**bundle.with_inputs(build).facts}, defaultdict(list)
    for reads in (json.loads(bytes(a.data)) for a in build.artifacts if a.kind == "manifest"):
        found |= {f"the variable {name}": value for name, value in reads["facts"].items() if value}
        for label, state in reads["files"].items():
            files[f"the file {label.partition('>/')[2] or label}"].append(state)
    return found | {label: hidden(states) for label, states in files.items()}
