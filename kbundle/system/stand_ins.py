"""Writes shell scripts that take the place of a program, and finds the real program behind one."""

import os
import shlex
from pathlib import Path

REAL_TOOLS = "KBUNDLE_REAL_TOOLS"
"""While this variable is set, each script only starts its real program."""
NOT_FOUND = 127
_LINK = ".real"


def write(path: Path, real: str | None, body: str) -> None:
    """Write a script at `path` that runs `body` in place of the `real` program.

    If `body` neither exits nor execs, the script fails as if the program were not installed.
    """
    way_past = f'[ -z "${REAL_TOOLS}" ] || exec {shlex.quote(real)} "$@"\n' if real else ""
    absent = f"echo {shlex.quote(path.name)}: not found >&2\nexit {NOT_FOUND}\n"
    script = f'#!/bin/sh\n{way_past}if [ -z "${REAL_TOOLS}" ]; then\n{body}\nfi\n{absent}'
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(os.fsencode(script))
    path.chmod(0o755)
    os.symlink(real or os.devnull, f"{path}{_LINK}")


def real_program(program: str | None) -> str | None:
    """Return the real program at this path, looking past any stand-in. None if there is none."""
    while program and os.path.islink(link := program + _LINK):
        program = os.readlink(link)
    return program if program and os.path.isfile(program) and os.access(program, os.X_OK) else None
