"""The workload's side of `kbundle replay`, `check` and `tune`.

The command describes the run in a file that an environment variable names. Every process that
inherits the variable and imports kbundle joins in.
"""

import json
import os
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from kbundle.bundle.reader import Bundle
from kbundle.model.candidates import describe_only, differing
from kbundle.model.devices import Profile
from kbundle.model.errors import Error, short_lines
from kbundle.model.requests import Request
from kbundle.recording import stacks
from kbundle.recording.callers import users_line
from kbundle.recording.journal import Journal, entry
from kbundle.recording.uses import Use
from kbundle.runtime.devices.current import substitute_throughout
from kbundle.runtime.devices.dry import DryDevice
from kbundle.runtime.dispatch.choice import Choice
from kbundle.runtime.launch.resolver import Observer
from kbundle.runtime.launch.uses import listeners
from kbundle.system.files import write_file
from kbundle.system.frames import calling_line, shorten
from kbundle.system.locks import once

VARIABLE = "KBUNDLE_SESSION"
Mode = Literal["replay", "check", "tune"]


@dataclass(frozen=True, eq=False)
class Session:
    mode: Mode
    folder: str
    """Where the journals go."""
    bundle: str
    """What `load` serves, in place of the recipe's output."""
    name: str
    recipe: str
    root: str
    """The recipe's folder. Reports name the files in it relative to it."""
    outputs: list[str]
    """The paths of the recipe's bundles, which may not exist yet."""
    providers: dict[str, Any]
    """By provider name, the data that the provider's code in the workload needs."""
    device: dict[str, Any] | None = None
    """The profile to dry-run for, or None for real GPUs."""
    zeros: bool = False
    gpus: int = 1
    extra_memory: int = 0
    """The bytes that CUDA reports for each GPU of a dry run, beyond its card's whole GiB."""
    round: int = 0
    """The number of this run, where a workload runs once for each possible winner of a race."""
    host_code: bool = False
    """Whether a check runs the bundle's host code. If not, it makes its own to compare."""
    has_compilers: bool = True
    scouts: bool = False
    """Whether a slow compile may yield a placeholder, after which the workload is run again."""
    tuning: dict[str, Any] | None = None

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
            f"{VARIABLE} names a run that has ended, or one of another kbundle release.",
            "Unset it, or install the same release for the workload and the command.",
        ) from None
    stacks.offer(Path(session.folder))
    if session.device:
        substitute_throughout(DryDevice(Profile.from_json(session.device), zeros=session.zeros))
    participant = (Checker if session.mode == "check" else Participant)(session)
    listeners.append(participant.used)
    return participant


class Participant(Observer):
    """Journals each use of a candidate."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.journal = Journal(Path(session.folder))
        self.reviewers: list[Callable[[Choice], str | None]] = []
        """Callbacks that see each choice once, and say if today's recipe would choose otherwise."""
        self._lines: weakref.WeakKeyDictionary[Choice, bytes] = weakref.WeakKeyDictionary()
        self._journalled: set[str] = set()

    @cached_property
    @once
    def bundle(self) -> Bundle:
        return Bundle(self.session.bundle, Path(self.session.bundle).name)

    def used(self, choice: Choice, launches: int) -> None:
        if (choice.catalog and choice.catalog is not self.bundle) or choice.variant.module < 0:
            return
        if (line := self._lines.get(choice)) is None:
            objection = next(filter(None, [review(choice) for review in self.reviewers]), None)
            line = self._lines[choice] = self._first_use(choice, objection)
        self.journal.add(line, launches)

    def note(self, use: Use, device: Profile) -> bytes:
        """Journal that a candidate is needed, and give the line that counts its launches."""
        if self.session.round and use.specialization:
            use = replace(use, raced=True)
        found = use.specialization.definitions if use.specialization else None
        if found and found.digest not in self._journalled:
            places = {name: self._shortened(*at) for name, at in found.places.items()}
            self.journal.add(entry("definitions", definitions=found.payload, places=places))
            self._journalled.add(found.digest)
        self.journal.add(line := entry("use", device=device.to_json(), use=use.to_json()), 0)
        return line

    def pick(self, possible_winners: Iterable[int], default: int) -> int:
        """Return this round's winner, or the last config if there are fewer configs than rounds."""
        return [default, *islice(possible_winners, self.session.round + 1)][-1]

    def ask_for_rounds(self, kernel: str, count: int) -> None:
        """Ask for one run for each of `count` configs, since launches may depend on the winner."""
        self.journal.add(entry("rounds", kernel=kernel, count=count))

    def pinned(self, sha256: str | None) -> None:
        """Note the pin with which the program loaded the recipe's bundle. A replay ignores it."""

    def _shortened(self, file: str, line: int) -> tuple[str, int]:
        return shorten(file, Path(self.session.root)), line

    def _first_use(self, choice: Choice, objection: str | None) -> bytes:
        got, asked = choice.variant, choice.request.specialization
        use = Use(got.candidate, got.target, choice.bucket, choice.specialized, asked)
        return self.note(use, choice.request.device)


class Checker(Participant):
    """Journals each call that the shipped bundle misses, or serves with second best."""

    def missed(self, request: Request, error: Error) -> None:
        self._report("miss", request, error.cause, str(error))

    def traced(self, request: Request, why: str) -> None:
        self._report("traced", request, why)

    def changed(self, request: Request, how: str) -> None:
        self._report("changed", request, how)

    def pinned(self, sha256: str | None) -> None:
        if sha256:
            file, line = self._shortened(*calling_line())
            self.journal.add(entry("pin", sha256=sha256, place=f"{file}:{line}"))

    def _first_use(self, choice: Choice, objection: str | None) -> bytes:
        if objection:
            self.changed(choice.request, objection)
        elif not choice.exact:
            both = choice.ideal.params, choice.variant.candidate.params
            asked, got = (describe_only(params, differing(*both)) for params in both)
            cause = f"{choice.request.kernel} with {asked} runs code for {got}."
            self._report("approximate", choice.request, cause)
        return entry("use")

    def _report(self, kind: str, request: Request, cause: str, message: str = "") -> None:
        """Journal a finding at the line that is running, and at the user's line that led there."""
        file, line = self._shortened(*calling_line())
        about = {"device": request.device.id, "kernel": request.kernel, "file": file, "line": line}
        caller = users_line(Path(self.session.root))
        if caller and (place := self._shortened(*caller))[0] != file:
            about |= {"caller_file": place[0], "caller_line": place[1]}
        said = {"message": short_lines(message or cause), "cause": cause}
        self.journal.add(entry(kind, finding=about | said))
