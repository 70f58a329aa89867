"""Runs a request's commands with the real tools, and logs all that those read.

A depfile would not do: it lists no path that was tried in vain, no variable, and nothing that the
assembler or the linker read. ninja is not used, since it would skip what it takes to be built.
"""

import os
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from kbundle.compiler.pool import usable_cores
from kbundle.dryrun.building import CannotBuild, built, link
from kbundle.dryrun.libraries import assembly
from kbundle.system.stand_ins import NOT_FOUND, REAL_TOOLS
from kbundle.toolkit.request import Request, Step
from kbundle.toolkit.uncapturable import Uncapturable

_SOURCE = Path(__file__).with_name("observer.c")


class Rejected(Exception):
    """A build command failed. The program must get its status and its output unchanged."""

    def __init__(self, status: int, log: bytes) -> None:
        lines = [line.strip() for line in log.decode(errors="replace").splitlines()]
        signs = ("error", "fatal", "not found", "cannot find")
        complaints = (line for line in lines if any(sign in line for sign in signs))
        super().__init__(f"{next(complaints, f'it exited with status {status}'):.300}")
        self.status, self.log = status, log


@dataclass(frozen=True)
class Observed:
    log: bytes
    period: range
    """The time during which the build ran, in nanoseconds."""
    names: Mapping[str, set[str]]
    """The paths and variables used, by the letters of `observer.c`, without temporary files."""


def observe(request: Request, home: str) -> Observed:
    """Run a request's commands, and return what they read. Raises Rejected or Uncapturable.

    `home` is the toolkit's folder.
    """
    try:
        observer = built("observer", _SOURCE.parent, _build_observer) / "observer.so"
    except CannotBuild as error:
        raise Uncapturable(f"kbundle cannot watch the compiler: {error}".rstrip(".")) from None
    libraries = [request.environment.get("LIBRARY_PATH"), f"{home}/lib64"]
    with suppress(CannotBuild):
        libraries.append(str(assembly.driver()))  # No wheel has a libcuda.so to link with.
    with tempfile.TemporaryDirectory(prefix="kbundle-") as scratch:
        (log := Path(scratch, "reads")).touch()
        (preloaded := Path(scratch, observer.name)).symlink_to(observer)
        plain = {**request.environment, REAL_TOOLS: "1", "TMPDIR": scratch}
        watched = plain | {
            "CCACHE_DISABLE": "1",
            "KBUNDLE_READS": str(log),
            "LD_PRELOAD": f"{preloaded} {plain.get('LD_PRELOAD', '')}",
            "LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
        }
        began, names = time.time_ns(), defaultdict[str, set[str]](set)
        output = _run_all(request, watched, plain)
        own = f"{scratch}/", f"{os.path.realpath(scratch)}/"
        for line in filter(None, set(os.fsdecode(log.read_bytes()).split("\0"))):
            if not line[1:].startswith(own):
                names[line[0]].add(line[1:])
    return Observed(output, range(began, time.time_ns()), names)


def _run_all(request: Request, watched: dict[str, str], plain: dict[str, str]) -> bytes:
    def run(step: Step) -> bytes:
        if request.from_ninja:
            os.makedirs(os.path.dirname(step.output), exist_ok=True)
        try:
            done = subprocess.run(
                step.words,
                cwd=request.folder,
                env=plain if step.tool == "python" else watched,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except OSError:
            raise Rejected(NOT_FOUND, os.fsencode(f"{step.words[0]}: not found\n")) from None
        if done.returncode:
            raise Rejected(done.returncode, done.stdout)
        return done.stdout

    pool = ThreadPoolExecutor(request.jobs or usable_cores())
    try:
        rounds = (pool.map(run, steps) for _, steps in groupby(request.steps, _parallel_group))
        return b"".join(log for logs in rounds for log in logs)
    finally:
        pool.shutdown(cancel_futures=True)


def _parallel_group(step: Step) -> object:
    """Return a key that is equal for steps that can run in parallel: compiles of one kind.

    A link runs alone, since it may need any output, even through `-l`.
    """
    return step if step.after or step.kind in ("library", "program") else step.kind


def _build_observer(folder: Path) -> None:
    link(folder / "observer.so", "-O2", "-w", _SOURCE, "-ldl")
