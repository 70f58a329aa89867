"""Compiles the dry run's C libraries, once for each set of inputs, into kbundle's cache."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from kbundle.compiler.cache import Cache
from kbundle.model.encoding import digest

COMPILER_VARIABLE = "KBUNDLE_DRY_CC"
"""The variable that names kbundle's own C compiler while compilers are hidden from the program."""
_GET_COMPILER = "Run `apt-get install build-essential`, or set CC to a compiler that works"


class CannotBuild(Exception):
    """The stand-in libraries cannot be built or loaded. The default fix is to reinstall torch."""

    def __init__(self, cause: str, fix: str = "Run `pip install --force-reinstall torch`") -> None:
        self.cause, self.fix = f"{cause}.", f"{fix}."
        super().__init__(f"{self.cause} {self.fix}")


def built(inputs: object, sources: Path, build: Callable[[Path], None]) -> Path:
    """Return the cached folder that `build` fills from `inputs` and the files in `sources`.

    The folder appears atomically. If several processes need it at once, only one builds it.
    """
    texts = [path.read_text() for path in sorted(sources.glob("*.*"))]
    folder = Cache.default().folder / "dry-run" / digest([inputs, texts, os.uname().machine])[:32]
    if folder.exists():
        return folder
    try:
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                # Build in a sibling folder: before Linux 5.19, Landlock forbids moving anything to
                # another parent.
                shutil.rmtree(draft := folder.with_suffix(".draft"), ignore_errors=True)
                draft.mkdir()
                build(draft)
                draft.rename(folder)
    except OSError as error:
        cause = f"{folder.parent} cannot be written ({error.strerror})"
        raise CannotBuild(cause, "Set KBUNDLE_CACHE to a folder that can be written") from None
    return folder


def cc(*arguments: str | Path) -> str:
    """Run the C compiler and return its standard output."""
    program, *flags = shlex.split(os.environ.get(COMPILER_VARIABLE) or os.environ.get("CC") or "cc")
    if not shutil.which(program):
        raise CannotBuild(f"there is no C compiler named {program}", _GET_COMPILER)
    done = subprocess.run(
        [program, *flags, *arguments], capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        complaint = next((line for line in done.stderr.splitlines() if "error" in line), "")
        cause = f"the C compiler {program} failed on kbundle's CUDA libraries: {complaint:.300}"
        raise CannotBuild(cause, _GET_COMPILER)
    return done.stdout


def link(library: Path, *arguments: str | Path) -> None:
    """Compile a shared library, whose file name is its soname."""
    flags = f"-Wl,-soname,{library.name},-Bsymbolic-functions"
    cc("-std=gnu11", "-shared", "-fPIC", "-pthread", flags, *arguments, "-o", library)
