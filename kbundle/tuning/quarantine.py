"""Remembers the candidates that faulted or hung, across the restart that they force.

An entry is keyed by the machine code and the launch rules, so a candidate is raced again once
either changes.
"""

from dataclasses import dataclass
from pathlib import Path

from kbundle.model.devices import Profile
from kbundle.model.encoding import digest
from kbundle.system.files import write_file
from kbundle.tuning.timed_race import RaceCandidate

FOLDER = "quarantine"


@dataclass(frozen=True)
class Quarantine:
    work_folder: Path
    device: Profile

    def reason(self, contender: RaceCandidate) -> str | None:
        try:
            return self._path(contender).read_text(errors="replace").strip()
        except OSError:
            return None

    def add(self, contender: RaceCandidate, reason: str) -> None:
        write_file(self._path(contender), f"{reason}\n".encode())

    def _path(self, contender: RaceCandidate) -> Path:
        variant = contender.variant
        code = variant.function.identity or variant.function.code
        where = digest([self.device.name, code, contender.launch_rules])[:12]
        return self.work_folder / FOLDER / f"{variant.candidate.hash}-{where}"
