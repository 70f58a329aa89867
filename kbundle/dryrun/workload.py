"""Starts the dry run of torch in a workload, and journals what a report should say of it."""

import os
import sys
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from kbundle.dryrun import errors
from kbundle.dryrun.start import DryRun
from kbundle.hooks.table import JITS
from kbundle.hooks.versions import UnsupportedError, require_supported
from kbundle.model.devices import Profile
from kbundle.recording.journal import entry
from kbundle.recording.session import Participant
from kbundle.runtime.devices.current import current_device
from kbundle.runtime.devices.dry import DryDevice


def before_torch(participant: Participant) -> None:
    if participant.session.device:
        _dry_run(participant).before_torch()


def before_bindings(participant: Participant) -> None:
    """Load the stand-ins now, since a program may import `cuda.bindings.runtime` before torch."""
    if "torch" not in sys.modules and find_spec("torch"):
        before_torch(participant)


def after_torch(participant: Participant) -> None:
    def journal(kind: str, text: object) -> None:
        participant.journal.add(entry(kind, text=str(text)))

    # A torch that is too old is refused later, where it is first needed.
    with suppress(UnsupportedError):
        if note := require_supported(JITS["inductor"]):
            journal("note", note)
    # Use an empty cache: a cached graph would hide Inductor's decisions, and a dry run's graphs
    # must not reach a real run.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(participant.session.folder, "inductor")
    if not participant.session.device:
        return
    dry_run, device = _dry_run(participant), current_device()
    assert isinstance(device, DryDevice)
    device.on_pointer = dry_run.after_torch()
    errors.listeners.append(lambda error: journal("refused", error))
    errors.zero_listeners.append(lambda line: journal("zeros", line))


@cache
def _dry_run(participant: Participant) -> DryRun:
    session = participant.session
    return DryRun(
        Profile.from_json(session.device), session.gpus, session.zeros, Path(session.folder)
    )
