"""The miss log: what production asked for that no workload had, for `prune --trace` to add."""

import os
import warnings

from kbundle.model.encoding import compact
from kbundle.model.errors import KernelMissingError
from kbundle.model.requests import CapturedRequest, Request
from kbundle.runtime.dispatch.choice import Choice
from kbundle.runtime.dispatch.preferences import Preferences
from kbundle.runtime.launch.resolver import Observer

VARIABLE = "KBUNDLE_MISS_LOG"
_MAX_LINES = 10_000


class MissLog(Observer):
    """Appends each new request once, in one write, so that processes can share the file."""

    def __init__(self, path: str, bundle: str) -> None:
        self._path, self._bundle = os.path.abspath(path), bundle
        self._logged: set[object] = set()

    @classmethod
    def if_wanted(cls, bundle: str) -> "MissLog | None":
        return cls(path, bundle) if (path := os.environ.get(VARIABLE)) else None

    def chose(self, choice: Choice) -> None:
        family, request = choice.family, choice.request
        combination = family.rules.combination(choice.variant.ordinal)
        if not choice.exact:
            exact = Preferences(family, request)
            key: object = request.device, request.kernel, compact(exact.params), exact.bucket
            self.add(key, request, "fewer assumptions")
        elif family.recorded is not None and (combination, choice.bucket) not in family.recorded:
            key = request.device, choice.variant.candidate, choice.bucket
            self.add(key, request, "unrecorded bucket")

    def missed(self, request: Request, error: KernelMissingError) -> None:
        self.add(compact(request.to_json()), request, "miss")

    def add(self, key: object, request: Request | CapturedRequest, reason: str) -> None:
        """Log a request, unless one with this `key` has been."""
        if key in self._logged or len(self._logged) >= _MAX_LINES:
            return
        self._logged.add(key)
        try:
            with open(self._path, "ab", buffering=0) as file:
                file.write(request.log_line(self._bundle, reason))
        except OSError as error:
            # A log that cannot be written must not take the server down with it.
            warnings.warn(f"{VARIABLE}: cannot write {self._path}: {error.strerror}.", stacklevel=1)
