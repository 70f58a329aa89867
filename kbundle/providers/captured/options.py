"""The options of `serve` and `run`, and how child processes inherit them."""

import json
import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from kbundle.bundle.opening import check_pin, open_bundle
from kbundle.bundle.reader import Bundle
from kbundle.model.errors import (
    BundleDamagedError,
    BundleError,
    BundleVersionError,
    KernelMissingError,
    NotABundleError,
    UsageError,
)
from kbundle.providers.captured.releases import other_versions
from kbundle.system.frames import warn

VARIABLE = "KBUNDLE_SERVE"


class ServeOptions(NamedTuple):
    """The arguments of one call of `serve`."""

    path: str
    on_miss: str
    sha256: str | None
    only: Sequence[str] | None = None
    host_code: bool = False

    @classmethod
    def of(
        cls, bundle: object, on_miss: object, sha256: str | None, only: object, host_code: object
    ) -> "ServeOptions":
        check_pin(sha256)
        if on_miss not in ("compile", "error"):
            raise UsageError(f"on_miss={on_miss!r:.60} is unknown.", 'Give "compile" or "error".')
        if not isinstance(bundle, str | os.PathLike):
            raise UsageError(
                f"serve cannot take {bundle!r:.60}, since child processes open the bundle too.",
                "Give the bundle's path.",
            )
        if not isinstance(host_code, bool):
            raise UsageError(
                f"host_code={host_code!r:.60} is not a boolean.", "Give True or False."
            )
        names = [*only] if isinstance(only, list | tuple) else []
        if only is not None and not (names and all(isinstance(name, str) for name in names)):
            cause = f"only={only!r:.60} is not a list of kernels' names."
            raise UsageError(cause, 'Write one such as ["mylib.*"], or leave it out.')
        return cls(os.path.abspath(bundle), str(on_miss), sha256, names or None, host_code)

    def covers(self, kernel: str) -> bool:
        return self.only is None or any(fnmatchcase(kernel, pattern) for pattern in self.only)

    def warn_of_unmatched_patterns(self, bundle: Bundle | BundleError) -> None:
        """Warn of each pattern in `only` that matches no kernel.

        That is no error, since a module may have had another name when it was shipped.
        """
        kernels = []
        if self.only and isinstance(bundle, Bundle):
            kernels = bundle.kernels("captured") + [b.name for b in bundle.builds if not b.device]
        for pattern in self.only or () if kernels else ():
            if not any(fnmatchcase(kernel, pattern) for kernel in kernels):
                warn(
                    "pattern-unmatched",
                    f"`only` has {pattern!r}, which no kernel of {self.path} matches. "
                    f"Its names are like {kernels[0]}.",
                )

    def may_cover(self, prefix: str) -> bool:
        """Whether `only` could match some name that starts with `prefix`."""
        starts = (re.split(r"[*?[]", pattern)[0] for pattern in self.only or ["*"])
        return any(start.startswith(prefix) or prefix.startswith(start) for start in starts)

    def open(self, *, is_here: bool = True) -> Bundle | BundleError:
        """Open the bundle. If it is damaged and the JITs may compile instead, return the error.

        `is_here` says that the program has the packages that this process has.
        """
        try:
            bundle = open_bundle(self.path, self.sha256)
            capture, _, unproven = bundle.capture, bundle.origin, why_unproven(bundle)
        except (BundleDamagedError, BundleVersionError, NotABundleError) as error:
            if self.on_miss == "error":
                raise
            return error
        if capture is None:
            raise UsageError(
                f"{self.path} has no captured kernels.",
                "Open it with `kbundle.load`, or add [capture] to its recipe and run `kbundle "
                "ship`.",
            )
        if self.on_miss == "error" and is_here and (problem := next(other_versions(bundle), None)):
            raise unproven or problem
        return bundle


def why_unproven(bundle: Bundle) -> KernelMissingError | None:
    if not bundle.lacks_evidence:
        return None
    return KernelMissingError(
        f"{bundle.label} has captured kernels from an earlier kbundle, which recorded too little "
        "to prove that they are what Triton would compile here.\n",
        "Run `kbundle ship` again.",
    )


def inherited() -> list[ServeOptions]:
    """What this process, or one that started it, has asked to be served."""
    try:
        return [ServeOptions(*fields) for fields in json.loads(os.environ.get(VARIABLE) or "[]")]
    except (ValueError, TypeError):
        raise UsageError(f"{VARIABLE} is not as `kbundle run` sets it.", "Unset it.") from None
