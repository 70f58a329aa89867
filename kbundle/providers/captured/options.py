"""What a program is served from, and the environment that tells its processes."""

import json
import os
from collections.abc import Mapping
from typing import NamedTuple

from kbundle.bundle.opening import check_pin, open_bundle
from kbundle.bundle.reader import Bundle
from kbundle.hooks.watching import reaching
from kbundle.model.errors import (
    BundleDamagedError,
    BundleError,
    BundleVersionError,
    NotABundleError,
    UsageError,
)

VARIABLE = "KBUNDLE_SERVE"


class ServeOptions(NamedTuple):
    """The arguments of one call of `serve`."""

    path: str
    on_miss: str
    sha256: str | None

    @classmethod
    def of(cls, bundle: object, on_miss: object, sha256: str | None) -> "ServeOptions":
        check_pin(sha256)
        if on_miss not in ("compile", "error"):
            raise UsageError(f'on_miss={on_miss!r:.60} is neither "compile" nor "error".')
        if not isinstance(bundle, str | os.PathLike):
            raise UsageError(
                f"serve takes a path, which children can open too, not {bundle!r:.60}."
            )
        return cls(os.path.abspath(bundle), str(on_miss), sha256)

    def open(self) -> Bundle | BundleError:
        """Damage is returned, if the JITs may compile instead."""
        try:
            bundle = open_bundle(self.path, self.sha256)
            capture, _ = bundle.capture, bundle.origin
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
        return bundle


def inherited() -> list[ServeOptions]:
    """What this process, or one that started it, has asked to be served."""
    try:
        return [ServeOptions(*fields) for fields in json.loads(os.environ.get(VARIABLE) or "[]")]
    except (ValueError, TypeError):
        raise UsageError(f"{VARIABLE} is not as `kbundle run` sets it.", "Unset it.") from None


def environment_with(options: ServeOptions) -> Mapping[str, str]:
    others = [other for other in inherited() if other.path != options.path]
    return reaching({**os.environ, VARIABLE: json.dumps([*others, options])})


def prepare(bundle: object, on_miss: str, sha256: str | None) -> Mapping[str, str]:
    """The environment for a command, once it is known that the bundle will do."""
    options = ServeOptions.of(bundle, on_miss, sha256)
    # Under `replay` and `check` the bundle need not exist yet, and is not what gets served.
    if "KBUNDLE_SESSION" not in os.environ:
        options.open()
    return environment_with(options)
