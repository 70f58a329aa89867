"""Checks whether everything that a build read, besides its sources, is unchanged.

The reads are a JSON object. `files` has the state of each labelled path that was found. `absent`
has the paths that were tried and not found, grouped under the first folder of each that did not
exist, so that one test covers many. `facts` has the variables that were read.
"""

from __future__ import annotations

import hashlib
import marshal
import os
import stat
import time

from kbundle.toolkit.roots import PYTHON

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

    from kbundle.system.entries import Entries
    from kbundle.toolkit.request import Request

FOLDER = "a folder"
_MEMO = "0" * 32
_SETTLED = 2 * 10**9
"""How many nanoseconds after a change a file's times are sure to reveal a further change."""


class States:
    """Digests files, and caches the digests of unchanged files in `entries`, under `name`."""

    def __init__(self, entries: Entries, name: str) -> None:
        self._entries, self._name, self._has_learnt = entries, name, False
        memo = entries.get(_MEMO, name)
        self._known: dict[str, tuple[object, str]] = marshal.loads(memo) if memo else {}

    def of(self, path: str) -> str | None:
        """Return a file's digest, FOLDER for a folder, or None if the path cannot be read."""
        try:
            status = os.stat(path)
            if stat.S_ISDIR(status.st_mode):
                return FOLDER
            mark = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            if (known := self._known.get(path)) and known[0] == mark:
                return known[1]
            with open(path, "rb", buffering=0) as file:
                state = hashlib.sha256(file.read()).hexdigest()[:16]
        except OSError:
            return None
        if status.st_ctime_ns < time.time_ns() - _SETTLED:
            self._known[path], self._has_learnt = (mark, state), True
        return state

    def save(self) -> None:
        if self._has_learnt:
            self._entries.put(_MEMO, self._name, marshal.dumps(self._known))


def changes(reads: Any, request: Request, states: States) -> Iterator[str]:
    """Yield a description of each read that differs for this request. A hit yields none."""
    locate = request.roots.path
    for name, old in reads["facts"].items():
        if (new := request.fact(name)) != old:
            subject = "Python" if name == PYTHON else f"the variable {name}"
            yield f"{subject} differs (shipped {old or 'unset'}, now {new or 'unset'})"
    for path, old in zip(_located(files := reads["files"], request), files.values(), strict=True):
        if (new := states.of(path)) != old:
            yield f"{path} {'differs' if new else 'is missing'}"
    for label, below in reads["absent"].items():
        if os.access(top := locate(label), os.F_OK):
            paths = (top + rest for rest in below.split("\0"))
            yield from (f"{path} is new" for path in paths if os.path.exists(path))


def _located(labels: Iterable[str], request: Request) -> list[str]:
    """Return `Roots.path` of each label, in one pass, which is quicker for thousands of them."""
    text = "\0" + "/\0".join([*labels, ""])
    for root, path in request.roots.paths.items():
        text = text.replace(f"\0{root}/", f"\0{path}/")
    return text[1:].split("/\0")[:-1]
