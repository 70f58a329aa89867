"""Builds the folder that a program is given as its CUDA toolkit.

It has the stand-ins for nvcc and ninja, and links to the rest of the real toolkit, if there is one.
"""

import marshal
import os
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kbundle.model.encoding import digest
from kbundle.model.records import Record
from kbundle.system import stand_ins
from kbundle.toolkit.finding import Tools, root_of
from kbundle.toolkit.stand_in import SETTINGS

_OWN_VARIABLES = ("DG_JIT_NVCC_COMPILER", "DJ_JIT_NVCC_COMPILER")
"""The variables that give a library the path of an nvcc to run directly."""
_PARENT = str(Path(__file__).absolute().parents[2])
_START = f"import sys; sys.path.append({_PARENT!r}); import kbundle.toolkit.stand_in as s; s.main()"


@dataclass(frozen=True)
class Answer(Record):
    """A tool's recorded reply to a query, such as `nvcc --version`."""

    tool: str
    arguments: tuple[str, ...]
    status: int
    output: str
    errors: str

    @property
    def as_case(self) -> str:
        question, output, errors = map(
            shlex.quote, (" ".join(self.arguments), self.output, self.errors)
        )
        return f"{question}) printf %s {output}; printf %s {errors} >&2; exit {self.status:d};;\n"


class Home:
    def __init__(
        self,
        tools: Tools,
        environment: Mapping[str, str],
        settings: Mapping[str, Any],
        answers: Sequence[Answer] = (),
        *,
        lacks_cxx: bool = False,
    ) -> None:
        """The stand-ins read `settings`. With `lacks_cxx`, `c++` gets a stand-in too."""
        self._tools, self._environment, self._answers = tools, environment, answers
        self._links, self._lacks_cxx = tools.links(), lacks_cxx
        named = (name for name in _OWN_VARIABLES if environment.get(name))
        self._own = {name: stand_ins.real_program(environment[name]) for name in named}
        roots = [*filter(None, [tools.root, *map(root_of, self._own.values())])]
        self._settings = {**settings, "tools": vars(tools), "toolkits": roots, "path": sys.path[1:]}

    @property
    def digest(self) -> str:
        """A digest of everything that `write` writes."""
        answers = [answer.to_json() for answer in self._answers]
        own = self._settings, self._links, self._own, self._lacks_cxx, answers
        return digest([*own, sys.executable, _START])

    def write(self, folder: Path, final: Path) -> None:
        """Fill an empty folder, which will be at `final` when it is used."""
        (folder / SETTINGS).write_bytes(marshal.dumps(self._settings))
        for parent in {os.path.dirname(place) for place in self._links}:
            (folder / parent).mkdir(exist_ok=True)
        for place, target in self._links.items():
            os.symlink(target, f"{folder}/{place}")
        scripts = {"bin/nvcc": self._tools.nvcc, "first/nvcc": self._tools.nvcc}
        scripts |= {f"{name}/nvcc": real for name, real in self._own.items()}
        for place, real in (scripts | {"first/ninja": self._tools.ninja}).items():
            tool = os.path.basename(place)
            start = [sys.executable, "-IS", "-c", _START, str(final), tool, str(final / place)]
            body = f'{_cases(self._answers, tool)}exec {shlex.join(start)} "$@"'
            stand_ins.write(folder / place, real, body)
        if self._lacks_cxx:
            stand_ins.write(folder / "first/c++", self._tools.cxx, _cases(self._answers, "c++"))

    def variables(self, folder: Path) -> dict[str, str]:
        """Return the variables that make a program use the toolkit in `folder`.

        `bin` does not go on the PATH, since a real toolkit's may hold many programs that are not
        CUDA's.
        """
        first, given = str(folder / "first"), self._environment
        rest = (
            entry for entry in given.get("PATH", os.defpath).split(os.pathsep) if entry != first
        )
        replaced = {"CUDA_PATH": str(folder)} | {
            name: f"{folder}/{name}/nvcc" for name in self._own
        }
        replaced |= {"CXX": f"{first}/c++"} if self._lacks_cxx else {}
        found = {"CUDA_HOME": str(folder), "PATH": os.pathsep.join([first, *rest])}
        return found | {name: value for name, value in replaced.items() if name in given}


def _cases(answers: Iterable[Answer], tool: str) -> str:
    cases = "".join(answer.as_case for answer in answers if answer.tool == tool)
    return f'case "$*" in\n{cases}esac\n'
