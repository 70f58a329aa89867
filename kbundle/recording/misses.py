"""Writes the miss log: the requests that production made and no workload did.

`prune` adds them to the bundle, from `--trace` or from the recipe's `miss_logs`.
"""

import os

from kbundle.model.encoding import digest
from kbundle.model.errors import Error
from kbundle.model.requests import Request
from kbundle.runtime.dispatch.choice import Choice
from kbundle.runtime.launch.resolver import Observer
from kbundle.system.frames import warn

VARIABLE = "KBUNDLE_MISS_LOG"
_MAX_LINES = 10_000


class MissLog(Observer):
    """Appends each new request once, in one write, so that processes can share the file."""

    def __init__(self, path: str, bundle: str) -> None:
        self._path, self._bundle = os.path.abspath(path), bundle
        self._logged: set[object] = set()
        self._has_warned = False

    @classmethod
    def if_wanted(cls, bundle: str) -> "MissLog | None":
        return cls(path, bundle) if (path := os.environ.get(VARIABLE)) else None

    def chose(self, choice: Choice) -> None:
        family, request, got = choice.family, choice.request, choice.variant
        if not choice.exact:
            key: object = request.device, request.specialization, choice.ideal, choice.bucket
            self._add(key, request, "fewer assumptions")
        elif family.recorded is not None and (
            (family.rules.combination(got.ordinal), choice.bucket) not in family.recorded
        ):
            self._add((request.device, got.candidate, choice.bucket), request, "unrecorded bucket")

    def missed(self, request: Request, error: Error) -> None:
        self._add(digest(request.to_json()), request, "miss")

    def _add(self, key: object, request: Request, reason: str) -> None:
        """Log a request, unless a request with the same `key` is logged already."""
        if key in self._logged or len(self._logged) >= _MAX_LINES:
            return
        self._logged.add(key)
        if len(self._logged) == _MAX_LINES:
            cause = f"{VARIABLE}: this process has logged {_MAX_LINES:,} calls, and logs no more."
            warn("miss-log-full", f"{cause} Ship with that log, and then collect another.")
        try:
            with open(self._path, "ab", buffering=0) as file:
                file.write(request.log_line(self._bundle, reason))
        except OSError as error:
            # A log that cannot be written must not take the server down with it.
            if self._has_warned:
                return
            self._has_warned = True
            cause = f"{VARIABLE}: cannot write {self._path}: {error.strerror}."
            warn("miss-log-unwritable", f"{cause} Name a file that this process can append to.")
