"""The workload's side of `kbundle replay`, `check` and `tune`.

The command describes the run in a file that an environment variable names. Every process that
inherits the variable and imports kbundle joins in.
"""

import json
import os
import weakref
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from kbundle.bundle.format import family_from_json
from kbundle.bundle.reader import Bundle
from kbundle.model.candidates import Candidate
from kbundle.model.catalog import Exemptions, Family
from kbundle.model.devices import Profile
from kbundle.model.encoding import digest
from kbundle.model.errors import Error, KernelMissingError
from kbundle.model.requests import Request
from kbundle.recording.journal import Journal, entry
from kbundle.recording.preferred import objection, passed_over
from kbundle.recording.skipping import NOTHING, Skipper
from kbundle.recording.traces import Launched
from kbundle.runtime.devices.current import substitute_throughout
from kbundle.runtime.devices.dry import DryDevice
from kbundle.runtime.dispatch.choice import Choice
from kbundle.runtime.launch.resolver import Observer, Resolver
from kbundle.runtime.launch.uses import listeners
from kbundle.system.files import write_file
from kbundle.system.frames import calling_line
from kbundle.system.locks import once

VARIABLE = "KBUNDLE_SESSION"


@dataclass(frozen=True)
class Session:
    mode: Literal["replay", "check", "tune"]
    folder: str
    """Where the journals go."""
    bundle: str
    """What `load` serves, in place of the recipe's output."""
    name: str
    recipe: str
    outputs: list[str]
    """The paths of the recipe's bundles, which may not exist yet."""
    families: dict[str, Any]
    """Today's rules and winners, as JSON."""
    device: dict[str, Any] | None = None
    """The profile to dry-run for, or None for real GPUs."""
    zeros: bool = False
    gpus: int = 1
    tuning: dict[str, Any] | None = None
    capture: dict[str, Any] | None = None
    """The recipe's `[capture]` table, with the `winners` of captured kernels."""

    def publish(self) -> dict[str, str]:
        """Write the description, and return the environment that leads to it."""
        path = Path(self.folder, "session.json")
        write_file(path, json.dumps(vars(self)).encode(), durable=False)
        return {VARIABLE: str(path)}


@once
def join() -> "Participant | None":
    """Take part in the run that the environment names, if any, until the process ends."""
    if not (path := os.environ.get(VARIABLE)):
        return None
    try:
        session = Session(**json.loads(Path(path).read_bytes()))
    except (OSError, ValueError, TypeError):
        raise Error(
            f"{VARIABLE} names a run that has ended, or one of another kbundle release. "
            "Unset it, or install the same release for the workload and the command."
        ) from None
    if session.device:
        substitute_throughout(DryDevice(Profile.from_json(session.device), zeros=session.zeros))
    participant = (Checker if session.mode == "check" else Participant)(session)
    listeners.append(participant.used)
    return participant


class Participant(Observer):
    """Journals what the served bundle launches."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.journal = Journal(Path(session.folder))
        self._families: dict[str, Family] = {}
        self._lines: weakref.WeakKeyDictionary[Choice, bytes] = weakref.WeakKeyDictionary()

    @cached_property
    @once
    def bundle(self) -> Bundle:
        return Bundle(self.session.bundle, Path(self.session.bundle).name)

    def family(self, kernel: str, stored: Family | None) -> Family | None:
        return self._today(kernel)

    def used(self, choice: Choice, launches: int) -> None:
        if choice.catalog is not self.bundle or choice.geometry is NOTHING:
            return
        if (line := self._lines.get(choice)) is None:
            variant = choice.variant
            launched = Launched(
                variant.candidate, variant.target, choice.bucket, choice.specialized
            )
            device = choice.request.device.to_json()
            line = self._lines[choice] = entry("launch", device=device, launch=launched.to_json())
            self._first_use(choice)
        self.journal.add(line, launches)

    def missed(self, request: Request, error: KernelMissingError) -> Resolver | None:
        self._exempt(request, Exemptions(known_misses=frozenset([digest(request.to_json())])))
        return None

    def report(self, kind: str, kernel: str, device: Profile, message: str) -> None:
        """Journal a finding, at the line of the program that is running."""
        file, line = calling_line()
        about = {"device": device.to_json(), "kernel": kernel, "message": message}
        self.journal.add(entry(kind, **about, file=file, line=line))

    def pinned(self, sha256: str | None) -> None:
        """The program has asked for the recipe's bundle. A replay cannot hold it to a pin."""
        if sha256 and self.session.mode == "check":
            file, line = calling_line()
            self.journal.add(entry("pin", sha256=sha256, file=file, line=line))

    def _first_use(self, choice: Choice) -> None:
        family = self._today(choice.request.kernel)
        assert family is not None
        if unusable := passed_over(family, choice):
            self._exempt(choice.request, Exemptions(frozenset(unusable)))

    def _exempt(self, request: Request, exemptions: Exemptions) -> None:
        about = {"device": request.device.to_json(), "kernel": request.kernel}
        self.journal.add(entry("exempt", **about, exemptions=exemptions.to_json()))

    def _today(self, kernel: str) -> Family | None:
        if kernel not in self._families and kernel in self.session.families:
            self._families[kernel] = family_from_json(kernel, self.session.families[kernel])
        return self._families.get(kernel)


class Checker(Participant):
    """Also journals each call that the shipped bundle misses, or serves with second best."""

    def family(self, kernel: str, stored: Family | None) -> Family | None:
        if stored is None and (today := self._today(kernel)):
            return Family(replace(today.rules, targets=()))
        return stored

    def missed(self, request: Request, error: KernelMissingError) -> Resolver | None:
        shipped = self.bundle.family(request.kernel)
        if shipped and digest(request.to_json()) in shipped.exemptions.known_misses:
            return None
        if Candidate(request.kernel, request.pinned) not in self._skipper.operations:
            self.report("miss", request.kernel, request.device, str(error))
        return self._skipper if self.session.device else None

    @cached_property
    @once
    def _skipper(self) -> Skipper:
        return Skipper(self.bundle, self)

    def _first_use(self, choice: Choice) -> None:
        shipped, got = self.bundle.family(choice.request.kernel), choice.variant
        assert shipped is not None
        today = self._today(choice.request.kernel) or shipped
        if difference := objection(today, shipped, choice):
            message = f"The call gets {got.candidate} for {got.target}, but {difference}."
            self.report("changed", choice.request.kernel, choice.request.device, message)
        elif not choice.exact:
            message = f"The call gets {got.candidate}, which assumes less than it could."
            self.report("approximate", choice.request.kernel, choice.request.device, message)
