"""Works out which captured candidates to ship, and which traces are too old to say."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from kbundle.model.captured import CaptureSettings
from kbundle.model.definitions import Definitions
from kbundle.model.devices import Profile
from kbundle.model.encoding import compact, reading_record
from kbundle.model.errors import listing
from kbundle.model.specializations import Constant, Specialization
from kbundle.model.winners import Winner
from kbundle.providers.captured.jobs import backend_of
from kbundle.providers.provider import Selection
from kbundle.recording.traces import Trace

_MANY_VALUES = 3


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
        self.winners: dict[bytes, Winner] = {}
        self._today: dict[tuple[str, str], dict[str, Definitions]] = {}
        """By JIT and kernel, and then by digest."""
        traces = selection.traces
        edits = {path: _edited_files(trace, folder) for path, trace in traces.items()}
        for paths in (traces.keys() - selection.brought, traces.keys() & selection.brought):
            self._learn(
                wanted
                for path in sorted(paths)
                for wanted, _ in _asked(traces[path])
                if edits[path].isdisjoint(wanted.definitions.files)
            )
        for path, trace in traces.items():
            for wanted, raced in _asked(trace):
                if (wanted.jit, wanted.kernel) not in self._today:
                    files = listing(sorted(edits[path]), most=3)
                    raise trace.stale(path, f"was made before {files} changed")
                self._add(str(path), wanted, trace.device, trace.label, optional=raced)
            for winner in trace.capture.winners if trace.capture else ():
                self.winners.setdefault(compact([vars(winner.key), trace.device.name]), winner)
        for place, request in selection.requests:
            if request.specialization:
                reason = f"miss log on {request.device.id}"
                self._add(place, request.specialization, request.device, reason, optional=False)

    def varying_constants(self) -> Iterator[tuple[str, str, list[str]]]:
        """Each kernel and constant that took many values, where no autotuner chose them."""
        tuned = {(w.key.kernel, name) for w in self.winners.values() for name in w.config or ()}
        values: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        for wanted, need in self.kept.items():
            for name, argument in wanted.arguments.items():
                if isinstance(argument, Constant) and not need.optional:
                    values[wanted.kernel, name].add(str(argument))
        for (kernel, name), seen in sorted(values.items()):
            if len(seen) >= _MANY_VALUES and (kernel, name) not in tuned:
                yield kernel, name, sorted(seen, key=lambda text: (len(text), text))

    def _learn(self, current: Iterable[Specialization]) -> None:
        """Today's definitions, of the kernels that are not yet known."""
        found: defaultdict[tuple[str, str], dict[str, Definitions]] = defaultdict(dict)
        for wanted in current:
            found[wanted.jit, wanted.kernel][wanted.definitions.digest] = wanted.definitions
        self._today = {**found, **self._today}

    def _add(
        self, place: str, asked: Specialization, device: Profile, reason: str, *, optional: bool
    ) -> None:
        if self.settings.skips(asked.kernel):
            return
        with reading_record(place, "captured call", "Remove it."):
            todays = self._as_today(asked)
        for wanted in todays:
            reasons = {wanted: (reason, optional)}
            if self.settings.generic:
                reasons.setdefault(wanted.generic(), ("generic = true", True))
            for item, (why, spare) in reasons.items():
                need = self.kept[item]
                need.reasons.add(why)
                need.devices.add(device)
                need.optional &= spare

    def _as_today(self, asked: Specialization) -> list[Specialization]:
        """A call that was made before an edit is for the kernel as it is today."""
        today, texts = self._today.get((asked.jit, asked.kernel), {}), backend_of(asked.jit).texts
        own = texts(asked.definitions)
        if asked.definitions.digest in today or not today:
            return [asked]
        # The same functions with other values around them are another closure, not an edit.
        sibling = [asked] if own in map(texts, today.values()) else []
        return [*(replace(asked, definitions=other) for other in today.values()), *sibling]


def sha256_of(path: Path) -> str | None:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return None


def _asked(trace: Trace) -> Iterator[tuple[Specialization, bool]]:
    return ((use.specialization, use.raced) for use in trace.uses if use.specialization)


def _edited_files(trace: Trace, folder: Path) -> set[str]:
    """A file that this machine lacks is not known to have changed."""
    files = trace.capture.files if trace.capture else {}
    return {path for path, then in files.items() if sha256_of(folder / path) not in (None, then)}
