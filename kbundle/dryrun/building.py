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
"""Names the C compiler where the program itself is to find none."""
_GET_COMPILER = "Run `apt-get install build-essential`, or set CC to a compiler that works"


class CannotBuild(Exception):
    """The stand-ins cannot be built or loaded. By default, torch's installation is at fault."""

    def __init__(self, cause: str, fix: str = "Run `pip install --force-reinstall torch`") -> None:
        super().__init__(f"{cause}. {fix}.")


def built(inputs: object, sources: Path, build: Callable[[Path], None]) -> Path:
    """The folder that `build` fills from `inputs` and from the files in `sources`.

    It appears whole or not at all, and of processes that race for it, one builds.
    """
    texts = [path.read_text() for path in sorted(sources.glob("*.*"))]
    folder = Cache.default().folder / "dry-run" / digest([inputs, texts, os.uname().machine])[:32]
    if folder.exists():
        return folder
    try:
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                # Beside it, since before Linux 5.19 Landlock lets nothing move to another folder.
                shutil.rmtree(draft := folder.with_suffix(".draft"), ignore_errors=True)
                draft.mkdir()
                build(draft)
                draft.rename(folder)
    except OSError as error:
        cause = f"{folder.parent} cannot be written ({error.strerror})"
        raise CannotBuild(cause, "Set KBUNDLE_CACHE to a folder that can be") from None
    return folder


def cc(*arguments: str | Path) -> str:
    """Run the C compiler, and give its output."""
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
