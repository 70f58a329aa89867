"""Works out which captured candidates to ship, and which traces are too old to say."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from kbundle.hooks.table import owner_of
from kbundle.model.builds import Build
from kbundle.model.captured import CaptureSettings
from kbundle.model.devices import Profile
from kbundle.model.encoding import compact, reading_record
from kbundle.model.errors import listing
from kbundle.model.specializations import Constant, Specialization
from kbundle.model.uncaptured import Uncaptured
from kbundle.model.winners import Winner
from kbundle.providers.captured import variation
from kbundle.providers.captured.jobs import backend_of
from kbundle.providers.provider import Selection
from kbundle.recording.traces import Trace


@dataclass
class Need:
    reasons: set[str] = field(default_factory=set)
    devices: set[Profile] = field(default_factory=set)
    optional: bool = True
    """Whether it is of no use on a device that cannot run it."""


class Needs:
    def __init__(self, settings: CaptureSettings, folder: Path, selection: Selection) -> None:
        """A trace from before an edit still counts, if another shows the kernel as it is now.

        Of a trace that was brought from elsewhere, it cannot be told whether it is that old.
        """
        self.settings = settings
        self.kept: defaultdict[Specialization, Need] = defaultdict(Need)
        self._asked: dict[Specialization, None] = {}
        """The calls that were really made, in order."""
        self.winners: dict[bytes, Winner] = {}
        self.logged: dict[Specialization, str] = {}
        """The place of the miss log's line that asked for each."""
        self._today: defaultdict[tuple[str, str], dict[str, Specialization]] = defaultdict(dict)
        """By JIT and kernel, a call with each of the definitions that are known to be current."""
        traces = selection.traces
        self._captures = {path: trace.capture for path, trace in traces.items() if trace.capture}
        self.never_launched = frozenset[str]().union(
            *(item.never_launched for item in self._captures.values())
        )
        left = [c.uncaptured for c in self._captures.values() if c.uncaptured is not None]
        is_known = len(left) == len(self._captures)
        self.uncaptured = frozenset[Uncaptured]().union(*left) if is_known else None
        self.releases: defaultdict[str, set[str]] = defaultdict(set)
        for capture in self._captures.values():
            for jit, release in capture.releases.items():
                self.releases[jit].add(release)
        states = {path: _file_states(trace, folder) for path, trace in traces.items()}
        for path, trace in traces.items():
            # A file that this machine lacks says nothing, so only its own traces get the benefit.
            current = (True,) if path in selection.external else (True, None)
            for wanted, _ in _asked(trace):
                if all(
                    states[path].get(file, True) in current for file in wanted.definitions.files
                ):
                    self._today[wanted.jit, wanted.kernel][wanted.definitions.digest] = wanted
        for path, trace in traces.items():
            for wanted, raced in _asked(trace):
                edited = sorted(f for f in wanted.definitions.files if states[path].get(f) is False)
                with reading_record(path, "trace", "Remove it."):
                    todays = self._as_today(wanted)
                if (
                    edited
                    and wanted.definitions.digest not in self._today[wanted.jit, wanted.kernel]
                ):
                    todays = [
                        item for item in todays if item != wanted and _same_file(item, wanted)
                    ]
                if not todays:
                    raise trace.stale(path, f"was made before {listing(edited, most=3)} changed")
                self._add(todays, trace.device, trace.label, optional=raced)
            for winner in trace.capture.winners if trace.capture else ():
                self.winners.setdefault(compact([vars(winner.key), trace.device.name]), winner)
        for place, request in selection.requests:
            if asked := request.specialization:
                with selection.line(), reading_record(place, "request", "Remove that line."):
                    self.logged |= dict.fromkeys(todays := self._as_today(asked), place)
                    self._add(todays, request.device, f"miss log on {request.device.id}")
        for call, relaxed in variation.relaxations(self._asked).items():
            if relaxed not in self.kept:
                self._keep(relaxed, "arguments that varied", self.kept[call].devices, optional=True)

    @cached_property
    def builds(self) -> list[Build]:
        """The host code that the workloads' JITs made."""
        return [b for path, capture in self._captures.items() for b in capture.whole_builds(path)]

    def warnings_of_constants(self) -> Iterator[str]:
        """Warn of the launched kernels' constants that seem to follow a size."""
        tuned = {(w.key.kernel, name) for w in self.winners.values() for name in w.config or ()}
        launched = (wanted for wanted, need in self.kept.items() if not need.optional)
        # Inductor chooses its kernels' constants itself, and its graphs have their own warnings.
        written = (call for call in launched if owner_of(call.jit, call.kernel) != "inductor")
        return variation.of_constants(written, tuned)

    def add_unaligned(self, rejected: Collection[Specialization]) -> bool:
        """For a kernel that needs what it knows of its integers. Says whether there was any."""
        asked = [(call, need) for call, need in self.kept.items() if self.settings.generic_pointers]
        lacking = [(call, need) for call, need in asked if call.generic(pointers=True) in rejected]
        for call, need in (item for item in lacking if item[0] not in rejected):
            spare = Need({'generic = "all"'}, need.devices)
            self.kept.setdefault(call.generic(integers=False, pointers=True), spare)
        return bool(lacking)

    def _add(
        self, calls: list[Specialization], device: Profile, reason: str, *, optional: bool = False
    ) -> None:
        for wanted in (call for call in calls if not self.settings.skips(call.kernel)):
            self._asked[wanted] = None
            reasons = {wanted: (reason, optional)}
            if self.settings.generic:
                reasons.setdefault(wanted.generic(), ("generic = true", True))
            if self.settings.generic_pointers:
                reasons.setdefault(wanted.generic(pointers=True), ('generic = "all"', True))
            for item, (why, spare) in reasons.items():
                self._keep(item, why, {device}, optional=spare)

    def _keep(
        self, wanted: Specialization, reason: str, devices: set[Profile], *, optional: bool
    ) -> None:
        need = self.kept[wanted]
        need.reasons.add(reason)
        need.devices |= devices
        need.optional &= optional

    def _as_today(self, asked: Specialization) -> list[Specialization]:
        """A call from before an edit is for the kernel as it is today.

        It is also kept as it is, unless its text is known to be an earlier one of the same file:
        it may be for another closure, another function constant, or a namesake.
        """
        today, texts = self._today[asked.jit, asked.kernel], backend_of(asked.jit).texts
        own = texts(asked.definitions)
        if asked.definitions.digest in today or not own:
            return [asked]
        alike = [call for call in today.values() if _named(call) == _named(asked)]
        current = (texts(call.definitions) for call in alike if _same_file(call, asked))
        is_edited = [
            any(own.get(name, text) != text for name, text in now.items()) for now in current
        ]
        kept = [] if is_edited and all(is_edited) else [asked]
        return [*(replace(asked, definitions=call.definitions) for call in alike), *kept]


def sha256_of(path: Path) -> str | None:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return None


def _asked(trace: Trace) -> Iterator[tuple[Specialization, bool]]:
    return ((use.specialization, use.raced) for use in trace.uses if use.specialization)


def _file_states(trace: Trace, folder: Path) -> dict[str, bool | None]:
    """Whether each file is as it was. None for one that this machine lacks."""
    files = trace.capture.files if trace.capture else {}
    found = {path: sha256_of(folder / path) for path in files}
    return {path: None if now is None else now == files[path] for path, now in found.items()}


def _named(call: Specialization) -> set[str]:
    """The definitions that the call's constants bring in."""
    constants = compact([leaf.value for _, leaf in call.leaves() if isinstance(leaf, Constant)])
    return {name for name in call.definitions.places if compact(name) in constants}


def _same_file(today: Specialization, asked: Specialization) -> bool:
    """Another machine has the recipe's folder, and installed packages, in other places."""
    own, other = (call.definitions.places.get(call.kernel, ("", 0))[0] for call in (today, asked))
    own = own.rpartition("-packages/")[2]
    return other == own or (other.startswith("/") and other.endswith(f"/{own}".replace("//", "/")))
