"""Turns what a build was seen to read into `reads`, which another machine can test."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from kbundle.toolkit.observing import Observed
from kbundle.toolkit.reads import FOLDER, States
from kbundle.toolkit.request import FLAG_VARIABLES, FOLDER_VARIABLES, Request
from kbundle.toolkit.roots import CWD, PACKAGES, PYTHON, is_pythons, split, tidy
from kbundle.toolkit.uncapturable import Uncapturable

_IGNORED_VARIABLES = re.compile(
    r"PATH|LD_\w*(PATH|PRELOAD)(?<!RUN_PATH)|HOME|PWD|TE?MP(DIR)?|\w*(TERM|COLOR|URLS)\w*|COLUMNS"
    r"|LANG(UAGE)?|LC_\w+|TZ|MAKEFLAGS|MALLOC_\w+|CCACHE_\w+|XDG_\w+|KBUNDLE_\w+"
)
"""Matches the variables that only locate the tools, or shape their messages."""
_SHARED = re.compile(r"\.so(\.\d+)*$")
_COMPILERS_OWN = re.compile(r"(.*?)/lib(?:64|exec)?/(?:gcc|clang)/")
_PREPROCESSED = (".c", ".cc", ".cpp", ".cu", ".cxx")


class Labelling:
    """Labels the paths that one build read. Raises Uncapturable if it was not fully observed."""

    def __init__(self, request: Request, seen: Observed, states: States, home: str) -> None:
        self._request, self._roots, self._seen, self._states = request, request.roots, seen, states
        self._home = home
        self._copied = {tidy(path) for path in seen.names["h"] | seen.names["r"] if path}
        self._tried = self._copied | {tidy(path) for path in seen.names["l"] if path}
        self._real = {path: os.path.realpath(self._at(path)) for path in self._tried}
        prefixes = (_COMPILERS_OWN.match(real) for real in self._real.values())
        self._prefixes = {"", *(match[1] for match in prefixes if match)}
        folders = ((label, path) for label, path in self._roots.paths.items() if label != CWD)
        both = {(label, p) for label, path in folders for p in (path, os.path.realpath(path))}
        self._folders = sorted(both, key=lambda pair: -len(pair[1]))
        self._is_named = cache(self._names_folder)
        self._require_proof()

    def reads(self, extra: Iterable[str] = ()) -> tuple[Any, Any]:
        """Return the reads that production must match, and the reads of the toolkit and system."""
        labelled, given, loose = set[str](), set[str](), set[str]()
        written = (os.path.realpath(self._at(path)) for path in self._seen.names["w"])
        # A source's name is not in the key, so one that is also included by name is a read too.
        sources = (path for path in self._request.sources if not self._is_included(path))
        own = {*written, *map(os.path.realpath, sources)}
        passing = "/proc/", "/sys/", f"{os.path.realpath(self._home)}/"
        for path, real in (self._real | {path: path for path in extra}).items():
            # A linker does not copy a shared library, which is found again as the product loads.
            is_linked = _SHARED.search(path) and path not in self._copied
            is_shared = is_linked and (os.path.exists(real) or path[-1].isdigit())
            if real in own or is_shared or "tmpxft_" in os.path.basename(path):
                continue
            if labels := [*self._labels(path)]:
                labelled.update(labels)
            elif self._is_given(path):
                given.update(
                    [real] if os.path.isfile(real) and not real.startswith(passing) else []
                )
            elif os.path.isfile(path) or path in self._seen.names["h"]:
                loose.add(path)
        known = {os.path.realpath(self._roots.path(label)) for label in labelled} if loose else ()
        labelled |= {path for path in loose if path not in known}
        return self._described(labelled, self._facts()), self._described(given, {})

    def _labels(self, path: str) -> Iterator[str]:
        """Yield a path's label under the nearest root.

        It is also labelled under any outer root through which it may have been found.
        """
        if not path.startswith("/"):
            yield CWD if path == "." else f"{CWD}/{path}"
            return
        nearest = None
        for label, folder in self._folders:
            if not f"{path}/".startswith(f"{folder.rstrip('/')}/"):
                continue
            rest = path.removeprefix(folder.rstrip("/"))
            if self._is_given(path) and not self._is_given(folder):
                return
            if nearest in (None, folder) or self._is_named(rest.split("/")[1]):
                nearest = nearest or folder
                yield label + rest

    def _is_included(self, path: str) -> bool:
        name = os.fsencode(os.path.basename(path))
        return any(name + mark in text for text in self._texts for mark in (b'"', b">"))

    def _names_folder(self, name: str) -> bool:
        return any(os.fsencode(f"{mark}{name}/") in text for text in self._texts for mark in '"<')

    @cached_property
    def _texts(self) -> list[bytes]:
        paths = {self._real[tidy(path)] for path in self._seen.names["h"] if path}
        files = (Path(path) for path in paths if os.path.isfile(path) and not self._is_given(path))
        words = (f'"{word}' for step in self._request.steps for word in step.words)
        return [*(file.read_bytes() for file in files), *map(os.fsencode, words)]

    def _is_given(self, path: str) -> bool:
        """Whether a path is the toolkit's or the system's. A compiler may have its own sysroot."""
        places = {path, os.path.normpath(path)}
        return path.startswith(f"{self._home}/") or any(
            self._roots.is_given(place.removeprefix(p)) for place in places for p in self._prefixes
        )

    def _described(self, labels: set[str], facts: dict[str, str | None]) -> Any:
        files, absent, exists = {}, defaultdict(list), cache(os.path.exists)
        for label in sorted(labels):
            if state := self._states.of(path := self._roots.path(label)):
                if state != FOLDER and os.stat(path).st_mtime_ns in self._seen.period:
                    raise Uncapturable(f"{path} changed while it was built")
                files[label] = state
                continue
            top, rest = split(label)
            for part in rest.split("/")[1:]:
                if not exists(self._roots.path(top := f"{top}/{part}")):
                    break
            absent[top].append(label.removeprefix(top))
        below = {top: "\0".join(rests) for top, rests in absent.items()}
        return {"files": files, "absent": below, "facts": facts}

    def _facts(self) -> dict[str, str | None]:
        names = self._seen.names["v"].difference(FOLDER_VARIABLES, FLAG_VARIABLES)
        names = {name for name in names if not _IGNORED_VARIABLES.fullmatch(name)}
        if any(is_pythons(path) and os.path.isfile(path) for path in self._tried):
            names.add(PYTHON)
        return {name: self._request.fact(name) for name in sorted(names)}

    def _require_proof(self) -> None:
        steps, sources = self._request.steps, self._request.sources
        preprocessed = {self._real[tidy(path)] for path in self._seen.names["h"] if path}
        for path in (path for step in steps for path in step.sources if path in sources):
            if path.endswith(_PREPROCESSED) and os.path.realpath(path) not in preprocessed:
                raise Uncapturable(f"kbundle could not see the compiler read {path}")
            if os.stat(path).st_mtime_ns in self._seen.period:
                raise Uncapturable(f"{path} changed while it was built")
        made = {os.path.realpath(path) for step in steps for path in (step.output, step.depfile)}
        for path in sorted(map(self._at, self._seen.names["w"])):
            if os.path.isfile(path) and os.path.realpath(path) not in made:
                raise Uncapturable(f"it also writes {path}")

    def _at(self, path: str) -> str:
        return os.path.join(self._request.folder, path)


def torchs_release(request: Request) -> list[str]:
    """Return the file that holds torch's version, if the build links with torch.

    That file counts as read, because torch's ABI may change although no header that was read does.
    """
    folder = request.roots.paths.get(f"{PACKAGES}/torch")
    return [f"{folder}/version.py"] if folder and "-lc10" in request.flags else []
