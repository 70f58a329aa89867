"""The environment of a captured workload: its JITs' caches, its toolkit, and the dry run's GPUs."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kbundle.hooks.table import JITS
from kbundle.hooks.watching import child_environment
from kbundle.model.devices import Profile
from kbundle.model.recipe import Workload
from kbundle.recording.session import Session

_UNREACHED = "unreached"


@contextmanager
def surrounding(
    workload: Workload, session: Session, environment: dict[str, str]
) -> Iterator[dict[str, str]]:
    # Imported late, as are the dry run's modules: a build must not wait for them.
    from kbundle.providers.captured.nvcc.workload import toolkit

    scratch = Path(session.folder)
    variables = filter(None, (jit.cache_variable for jit in JITS.values()))
    caches = {variable: str(scratch / _UNREACHED / variable) for variable in variables}
    environment = child_environment(environment) | caches | {"KBUNDLE_CAPTURE": "1"}
    with _dry(workload, session, environment) as environment, toolkit(session, environment) as own:
        yield environment | own


@contextmanager
def _dry(
    workload: Workload, session: Session, environment: dict[str, str]
) -> Iterator[dict[str, str]]:
    if not session.device:
        yield environment
        return
    from kbundle.dryrun import building, libraries, management
    from kbundle.providers.captured import provenance

    scratch, device = Path(session.folder), Profile.from_json(session.device)
    with suppress(building.CannotBuild):
        environment |= libraries.environment(device, workload.gpus, environment)
        environment["KBUNDLE_DRY_EXTRA_MEMORY"] = str(session.extra_memory)
        # The shell's choice among the real GPUs says nothing of the dry run's.
        if "CUDA_VISIBLE_DEVICES" not in workload.env:
            environment.pop("CUDA_VISIBLE_DEVICES", None)
    environment |= management.environment(device, workload.gpus, scratch, environment)
    yield environment | provenance.environment(scratch)
    provenance.note_refusals(scratch)
    if session.mode != "check":
        provenance.conclude(scratch)


def escaped(scratch: Path) -> list[str]:
    """What was compiled out of reach: a process that takes part has caches of its own."""
    patterns = (
        f"{jit.cache_variable}/**/{jit.uncaptured_glob}"
        for jit in JITS.values()
        if jit.uncaptured_glob
    )
    return sorted({path.stem for each in patterns for path in (scratch / _UNREACHED).glob(each)})
