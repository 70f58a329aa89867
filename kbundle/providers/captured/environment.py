"""The environment that tells a program, and all that it starts, what they are served from."""

import json
import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from kbundle.bundle.reader import Bundle
from kbundle.hooks.watching import child_environment
from kbundle.model.errors import BundleError
from kbundle.providers.captured.options import VARIABLE, ServeOptions, inherited


def prepare(options: ServeOptions, program: str) -> Mapping[str, str]:
    """The environment for a command, once it is known that the bundle will do."""
    # Under `replay` and `check` the bundle need not exist yet, and is not what gets served.
    if "KBUNDLE_SESSION" in os.environ:
        return environment_with(options, None)
    prefix = Path(shutil.which(program) or sys.executable).absolute().parent.parent
    is_environment = (prefix / "pyvenv.cfg").exists() or (prefix / "conda-meta").exists()
    opened = options.open(is_here=not is_environment or prefix.samefile(sys.prefix))
    options.warn_of_unmatched_patterns(opened)
    return environment_with(options, opened)


def environment_with(
    options: ServeOptions, opened: Bundle | BundleError | None
) -> Mapping[str, str]:
    """Only a bundle that has nvcc's builds changes where the program finds its tools."""
    others = [other for other in inherited() if other.path != options.path]
    variables = child_environment({**os.environ, VARIABLE: json.dumps([*others, options])})
    if not _has_builds(options, opened):
        return variables
    from kbundle.providers.captured.nvcc import production

    every = [*((other, other.open(is_here=False)) for other in others), (options, opened)]
    served = [(own, b) for own, b in every if b and _has_builds(own, b)]
    return variables | production.environment(served, variables)


def _has_builds(options: ServeOptions, opened: Bundle | BundleError | None) -> bool:
    """A damaged one may have had some, so a build must say that it is not served."""
    if not (opened and options.may_cover("nvcc.")):
        return False
    if isinstance(opened, BundleError):
        from kbundle.toolkit.finding import Tools

        return bool(Tools.find(os.environ).nvcc)
    return bool(opened.capture and "nvcc" in opened.capture.releases)
