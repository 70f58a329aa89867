"""The workload's side of `kbundle replay`, `check` and `tune`.

The command describes the run in a file that an environment variable names. Every process that
inherits the variable and imports kbundle joins in.
"""

import json
import os
import sys
import weakref
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from kbundle.bundle.format import family_from_json
from kbundle.bundle.reader import Bundle
from kbundle.model.catalog import Family
from kbundle.model.devices import Profile
from kbundle.model.encoding import digest
from kbundle.model.errors import Error, KernelMissingError
from kbundle.model.requests import Request
from kbundle.recording.journal import Journal, entry
from kbundle.recording.traces import Launched
from kbundle.runtime import recorder
from kbundle.runtime.dispatch import Choice, Preferences, passed_over
from kbundle.runtime.dry import DryDevice, dry_run_throughout
from kbundle.runtime.geometry import Geometry
from kbundle.runtime.resolver import DroppedError, Monitor
from kbundle.system.files import write_file

VARIABLE = "KBUNDLE_SESSION"
_PACKAGE = str(Path(__file__).parent.parent) + os.sep


@dataclass(frozen=True)
class Session:
    mode: Literal["replay", "check", "tune"]
    folder: str
    """Where the journals go."""
    bundle: str
    """What `load` serves, in place of the recipe's output."""
    name: str
    file_names: list[str]
    families: dict[str, Any]
    """Today's rules and winners, as JSON."""
    device: dict[str, Any] | None = None
    """The profile to dry-run for, or None for real GPUs."""
    zeros: bool = False
    tuning: dict[str, Any] | None = None

    def publish(self) -> dict[str, str]:
        """Write the description, and return the environment that leads to it."""
        path = Path(self.folder, "session.json")
        write_file(path, json.dumps(vars(self)).encode(), durable=False)
        return {VARIABLE: str(path)}


def join() -> "Participant | None":
    if not (path := os.environ.get(VARIABLE)):
        return None
    try:
        session = Session(**json.loads(Path(path).read_bytes()))
    except (OSError, ValueError, TypeError):
        raise Error(
            f"{VARIABLE} names a run that has ended, or one of another kbundle release. "
            "Unset it, or install the same release for the workload and the command."
        ) from None
    return (Checker if session.mode == "check" else Participant)(session)


class Participant(Monitor):
    """Journals what the served bundle launches."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.journal = Journal(Path(session.folder))
        self._families: dict[str, Family] = {}
        self._lines: weakref.WeakKeyDictionary[Choice, bytes] = weakref.WeakKeyDictionary()
        if session.device:
            dry_run_throughout(DryDevice(Profile.from_json(session.device), zeros=session.zeros))
        recorder.sinks.append(self)

    @cached_property
    def bundle(self) -> Bundle:
        return Bundle(self.session.bundle, Path(self.session.bundle).name)

    def family(self, kernel: str, stored: Family | None) -> Family | None:
        return self._today(kernel)

    def add(self, choice: Choice, launches: int) -> None:
        if choice.catalog is not self.bundle:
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

    def missed(self, request: Request, error: KernelMissingError) -> None:
        self._excuse(request, digest(request.to_json()))

    def _first_use(self, choice: Choice) -> None:
        family = self._today(choice.request.kernel)
        assert family is not None
        for token in passed_over(family, choice) or ():
            self._excuse(choice.request, token)

    def _excuse(self, request: Request, token: str) -> None:
        device = request.device.to_json()
        self.journal.add(entry("excused", device=device, kernel=request.kernel, token=token))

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

    def missed(self, request: Request, error: KernelMissingError) -> None:
        shipped = self.bundle.family(request.kernel)
        if shipped and digest(request.to_json()) in shipped.excused:
            return
        self._report("miss", request, str(error))
        if self.session.device:
            raise DroppedError(str(error)) from None

    def _first_use(self, choice: Choice) -> None:
        shipped, got = self.bundle.family(choice.request.kernel), choice.variant
        assert shipped is not None
        today = self._today(choice.request.kernel) or shipped
        if objection := _objection(today, shipped, choice):
            message = f"The call gets {got.candidate} for {got.target}, but {objection}."
            self._report("changed", choice.request, message)

    def _report(self, kind: str, request: Request, message: str) -> None:
        frame: Any = sys._getframe()
        while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
            frame = frame.f_back
        place = {"file": os.path.abspath(frame.f_code.co_filename), "line": frame.f_lineno}
        about = {"device": request.device.to_json(), "kernel": request.kernel, "message": message}
        self.journal.add(entry(kind, **about, **place))


def _objection(today: Family, shipped: Family, choice: Choice) -> str | None:
    """How today's recipe and tuning would serve the call otherwise."""
    variant, request = choice.variant, choice.request
    try:
        ordinal, earlier = today.rules.ordinal(variant.candidate.params), passed_over(today, choice)
        if ordinal is None or earlier is None:
            return "today's recipe does not allow that"
        for token, better in earlier.items():
            if token not in shipped.excused:
                return f"today's recipe and tuning choose {better}"
        values = Preferences(today, request).values(ordinal)
        geometry = Geometry.of(today.rules, request, values, variant.function)
    except Error as error:
        return f"today's recipe reads other things of it ({error})"
    then, now = vars(choice.geometry), vars(geometry)
    changes = [f"{key} {now[key]}, not {then[key]}" for key in now if now[key] != then[key]]
    return f"today's recipe launches it with {changes[0]}" if changes else None
