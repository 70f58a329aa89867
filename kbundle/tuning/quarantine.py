"""Candidates that faulted or hung, remembered across the restart that they force.

An entry names the machine code, so fixing the kernel lets the candidate back in.
"""

from dataclasses import dataclass
from pathlib import Path

from kbundle.model.files import digest, write_file
from kbundle.runtime.dispatch import Choice


@dataclass(frozen=True)
class Quarantine:
    work_folder: Path

    @property
    def folder(self) -> Path:
        return self.work_folder / "quarantine"

    def reason(self, choice: Choice) -> str | None:
        try:
            return self._path(choice).read_text(errors="replace").strip()
        except OSError:
            return None

    def admit(self, choice: Choice, reason: str) -> None:
        write_file(self._path(choice), f"{reason}\n".encode())

    def _path(self, choice: Choice) -> Path:
        variant = choice.variant
        where = digest([choice.request.device.name, variant.function.code])[:12]
        return self.folder / f"{variant.candidate.hash}-{where}"
