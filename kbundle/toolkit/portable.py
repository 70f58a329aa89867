"""Stores a request in a line of a miss log, from which another machine can build it.

The line holds the program's own files, and only names those of installed packages. If a file is
missing from it, the build fails. The result cannot be stale code, since a product is served only
where all that it read matches.
"""

import os
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from kbundle.model.records import Record
from kbundle.toolkit.request import Request
from kbundle.toolkit.roots import CWD, PACKAGES, PYTHON, TOOLKIT, split
from kbundle.toolkit.uncapturable import Uncapturable

_INCLUDE = re.compile(r'#[ \t]*include[ \t]*["<]([^">\n]+)')
_LABEL = re.compile(r"<(?:\d+|cwd|packages|python|toolkit)>(?:/(?:<source \d+>|[^\s\">:])*)?")
_LABELLED_INCLUDE = re.compile(r'#[ \t]*include[ \t]*["<]<.*')
_BYTES = "latin-1"
_SPARE_PARENTS = "up/up/up/up"
"""Spare folders above each root, so that a path that starts with `..` stays in the scratch
folder."""


@dataclass(frozen=True)
class Portable(Record):
    steps: tuple[tuple[str, ...], ...]
    variables: Mapping[str, str]
    names: Mapping[str, str]
    """By its label, the name of each source."""
    files: Mapping[str, str]
    """By label, the content of each source and header that is in no installed package."""
    folders: tuple[str, ...]
    """The labels of the program's own folders that exist."""

    @classmethod
    def of(cls, request: Request) -> "Portable":
        own = {label: path for label, path in request.roots.paths.items() if _is_own(label)}
        words = (word for step in request.steps for word in step.spelled)
        named = {*own, *(word for word in words if word.startswith(f"{CWD}/"))}
        folders = tuple(sorted(f for f in named if os.path.isdir(request.roots.path(f))))
        files = {label: text.decode(_BYTES) for label, text in request.texts.items()}
        waiting = [*files]
        for label in waiting:
            for found in _included(files[label], [os.path.dirname(label), *folders]):
                if found not in files and os.path.isfile(path := request.roots.path(found)):
                    files[found] = Path(path).read_bytes().decode(_BYTES)
                    waiting.append(found)
        return cls(
            tuple(tuple(step.spelled) for step in request.steps),
            request.variables,
            {label: os.path.basename(path) for path, label in request.sources.items()},
            {label: text for label, text in files.items() if _is_own(label)},
            folders,
        )

    def request(self, scratch: Path, home: str, environment: Mapping[str, str]) -> Request:
        """Write the files into an empty folder, and return their request. Raises Uncapturable."""
        (cwd := scratch / "cwd" / _SPARE_PARENTS).mkdir(parents=True)

        def placed(label: str) -> str:
            if label.startswith("<output "):
                return str(scratch / re.sub(r"[^\w.]", "", label))
            if label in self.names:
                label = f"{os.path.dirname(label)}/{self.names[label]}"
            root, rest = split(label)
            if root == CWD:
                return f".{rest}"
            if root.startswith(PACKAGES):
                return installed(label)
            known = {TOOLKIT: home, PYTHON: sysconfig.get_path("include")}
            is_numbered = re.fullmatch(r"<\d+>", root)
            return (
                f"{scratch}/{root[1:-1]}/{_SPARE_PARENTS}" if is_numbered else known.get(root, root)
            ) + rest

        def inside(label: str) -> Path:
            if not (path := Path(os.path.normpath(cwd / placed(label)))).is_relative_to(scratch):
                raise Uncapturable(f"{label} is too far outside its folders")
            return path

        def unlabelled(text: str) -> str:
            return _LABEL.sub(lambda match: placed(match[0]), text)

        for label in self.folders:
            inside(label).mkdir(parents=True, exist_ok=True)
        for label, text in self.files.items():
            (path := inside(label)).parent.mkdir(parents=True, exist_ok=True)
            text = _LABELLED_INCLUDE.sub(lambda match: unlabelled(match[0]), text)
            path.write_bytes(text.encode(_BYTES))
        programs = {"nvcc": f"{home}/bin/nvcc", "python": sys.executable}
        commands = [[programs.get(tool, tool), *map(placed, rest)] for tool, *rest in self.steps]
        variables = {name: unlabelled(value) for name, value in self.variables.items()}
        return Request(commands, str(cwd), {**environment, **variables}, [home])


def _included(text: str, folders: list[str]) -> Iterator[str]:
    for name in _INCLUDE.findall(text):
        yield from (f"{folder}/{name}" for folder in folders if _is_own(folder) and name[0] != "<")


def _is_own(label: str) -> bool:
    return label.startswith("<") and not label.startswith((PACKAGES, PYTHON, TOOLKIT))


def installed(label: str) -> str:
    """Return this Python's real path for a label inside a package. Raises Uncapturable."""
    root, rest = split(label)
    return _package(root.removeprefix(f"{PACKAGES}/").rstrip("'")) + rest


@cache
def _package(name: str) -> str:
    places = (os.path.join(folder, name) for folder in sys.path if folder.endswith("-packages"))
    if not (found := next(filter(os.path.exists, places), None)):
        raise Uncapturable(f"it needs the package {name}, which is not installed")
    return found
