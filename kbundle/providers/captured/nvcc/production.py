"""Gives a served program a toolkit whose builds come from its bundles."""

import fcntl
import json
import os
import stat
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from kbundle.bundle.reader import Bundle
from kbundle.compiler.cache import Cache
from kbundle.hooks.watching import VARIABLES
from kbundle.model.errors import BundleError, Error
from kbundle.providers.captured.nvcc import questions
from kbundle.providers.captured.options import ServeOptions
from kbundle.toolkit.finding import Tools
from kbundle.toolkit.home import Home

_PACKAGE = __name__.rpartition(".")[0]


def environment(
    served: Sequence[tuple[ServeOptions, Bundle | BundleError]], given: Mapping[str, str]
) -> dict[str, str]:
    """The variables to change. This process becomes the program, or is it already."""
    answers, shipped = [], []
    for options, bundle in served:
        try:
            if isinstance(bundle, BundleError):
                raise bundle
            answers += questions.among(bundle.builds)
            shipped += [item.sha256 for build in bundle.builds for item in build.artifacts]
        except BundleError:  # The first build meets it again, and warns.
            if options.on_miss == "error":
                raise
    tools, cache, options_of = Tools.find(given), _writable_cache(), [[*o] for o, _ in served]
    settings = {"otherwise": f"{_PACKAGE}.serving", "entries": cache.root, "is_checked": False}
    settings |= {"served": options_of, "shipped": shipped}
    home = Home(tools, given, settings, answers, lacks_cxx=not tools.cxx)
    if not (folder := cache.folder / "toolkits" / home.digest).exists():
        _write(home, folder)
        _stock_meanwhile([str(folder), str(cache.folder), json.dumps(options_of)])
    _let_others_append(2)
    return home.variables(folder) | {"KBUNDLE_PROGRAM": str(os.getpid())}


def _writable_cache() -> Cache:
    """A container's home folder is often read-only."""
    with suppress(OSError):
        (toolkits := (cache := Cache.default()).folder / "toolkits").mkdir(
            parents=True, exist_ok=True
        )
        if os.access(toolkits, os.W_OK):
            return cache
    try:
        return Cache(Path(tempfile.mkdtemp(prefix="kbundle-")), cache.limit)
    except OSError:
        cause = f"The bundle's nvcc builds need a folder to be unpacked in, such as {cache.folder}."
        raise Error(cause, "Set KBUNDLE_CACHE to one that can be written.") from None


def _write(home: Home, folder: Path) -> None:
    """It appears whole. Of processes that race for it, any may win."""
    try:
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as parent:
            (draft := Path(parent, folder.name)).mkdir()
            home.write(draft, folder)
            draft.rename(folder)
    except OSError as error:
        if not folder.exists():
            cause = f"{folder}: cannot write: {error.strerror}."
            raise Error(cause, "Set KBUNDLE_CACHE to a folder that can be written.") from None


def _stock_meanwhile(arguments: list[str]) -> None:
    """A shell starts it and exits, so that the program has no child that it never started."""
    command = [sys.executable, "-Pm", f"{_PACKAGE}.stocking", *arguments]
    with suppress(OSError):
        subprocess.run(
            ["/bin/sh", "-c", f'unset {" ".join(VARIABLES)}; "$@" &', "-", *command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )


def _let_others_append(descriptor: int) -> None:
    """If it is a file, the program would otherwise write over the stand-ins' warnings."""
    with suppress(OSError):
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            fcntl.fcntl(
                descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) | os.O_APPEND
            )
