"""Candidates that faulted or hung, remembered across the restart that they force.

An entry names the machine code and the launch rules, so fixing either lets the candidate back in.
"""

from dataclasses import dataclass
from pathlib import Path

from kbundle.model.encoding import digest
from kbundle.model.rules import Rules
from kbundle.runtime.dispatch.choice import Choice
from kbundle.system.files import write_file

FOLDER = "quarantine"


@dataclass(frozen=True)
class Quarantine:
    work_folder: Path
    rules: Rules

    def reason(self, choice: Choice) -> str | None:
        try:
            return self._path(choice).read_text(errors="replace").strip()
        except OSError:
            return None

    def admit(self, choice: Choice, reason: str) -> None:
        write_file(self._path(choice), f"{reason}\n".encode())

    def _path(self, choice: Choice) -> Path:
        variant, rules = choice.variant, self.rules
        shape = [rule.text for rule in (*rules.grid, *rules.block, rules.shared) if rule]
        where = digest([choice.request.device.name, variant.function.code, shape])[:12]
        return self.work_folder / FOLDER / f"{variant.candidate.hash}-{where}"
