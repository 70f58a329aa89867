"""The environment of a captured workload: its JITs' caches, and the dry run's GPUs."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kbundle.hooks.table import JITS
from kbundle.hooks.watching import reaching
from kbundle.model.devices import Profile
from kbundle.model.recipe import Workload

_UNREACHED = "unreached"


@contextmanager
def surrounding(
    workload: Workload, device: Profile | None, scratch: Path, environment: dict[str, str]
) -> Iterator[dict[str, str]]:
    variables = filter(None, (jit.cache_variable for jit in JITS.values()))
    caches = {variable: str(scratch / _UNREACHED / variable) for variable in variables}
    environment = reaching(environment) | caches | {"KBUNDLE_CAPTURE": "1"}
    if not device:
        yield environment
        return
    # Imported late: a build must not wait for them.
    from kbundle.dryrun import building, libraries, management
    from kbundle.providers.captured import provenance

    with suppress(building.CannotBuild):
        environment |= libraries.environment(device, workload.gpus, environment)
        # The shell's choice among the real GPUs says nothing of the dry run's.
        if "CUDA_VISIBLE_DEVICES" not in workload.env:
            environment.pop("CUDA_VISIBLE_DEVICES", None)
    environment |= management.environment(device, workload.gpus, scratch, environment)
    yield environment | provenance.environment(scratch)
    provenance.conclude(scratch, set())


def escaped(scratch: Path) -> list[str]:
    """What was compiled out of reach: a process that takes part has caches of its own."""
    patterns = (f"{jit.cache_variable}/**/{jit.telltale}" for jit in JITS.values() if jit.telltale)
    return sorted({path.stem for each in patterns for path in (scratch / _UNREACHED).glob(each)})
