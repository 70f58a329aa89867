"""Puts the compilers out of a workload's reach, as they are in production, and sees who asks."""

import os
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path

from kbundle.dryrun.building import COMPILER_VARIABLE

_HIDDEN = ("c++", "cc", "clang", "clang++", "g++", "gcc", "ninja", "nvcc")


def hidden(scratch: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """The variables under which each compiler fails as if it were not installed."""
    (folder := scratch / "compilers").mkdir()
    log = shlex.quote(str(folder / "asked"))
    for name in _HIDDEN:
        script = f"#!/bin/sh\necho {name} >> {log}\necho {name}: not found >&2\nexit 127\n"
        (folder / name).write_text(script)
        (folder / name).chmod(0o755)
    # kbundle may still have to build its stand-ins for NVIDIA's libraries.
    path = environment.get("PATH", os.defpath)
    program, *flags = shlex.split(environment.get("CC") or "cc")
    own = shlex.join([shutil.which(program, path=path) or program, *flags])
    named = {name: str(folder / tool) for name, tool in (("CC", "cc"), ("CXX", "c++"))}
    named = {name: stub for name, stub in named.items() if name in environment}
    return {"PATH": f"{folder}{os.pathsep}{path}", COMPILER_VARIABLE: own, **named}


def asked_for(scratch: Path) -> list[str]:
    log = scratch / "compilers/asked"
    return sorted(set(log.read_text().split())) if log.exists() else []
