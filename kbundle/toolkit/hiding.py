"""Hides the compilers from a workload, as in production, and logs each attempt to run one."""

import os
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path

from kbundle.dryrun.building import COMPILER_VARIABLE
from kbundle.system import stand_ins

FOLDER = "compilers"
_HIDDEN = ("c++", "cc", "clang", "clang++", "g++", "gcc", "ninja", "nvcc")
_NAMED = {"cc": "CC", "c++": "CXX"}


def hidden(scratch: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables under which each compiler fails as if it were not installed."""
    folder, path = scratch / FOLDER, environment.get("PATH", os.defpath)
    log = shlex.quote(str(folder / "asked"))
    for name in _HIDDEN:
        real = shutil.which(environment.get(_NAMED.get(name, ""), name), path=path)
        stand_ins.write(folder / name, real, f"echo {name} >> {log}")
    # kbundle may still have to build its stand-ins for NVIDIA's libraries.
    program, *flags = shlex.split(environment.get("CC") or "cc")
    own = shlex.join([shutil.which(program, path=path) or program, *flags])
    named = {name: str(folder / tool) for tool, name in _NAMED.items() if name in environment}
    return {"PATH": f"{folder}{os.pathsep}{path}", COMPILER_VARIABLE: own, **named}


def asked_for(scratch: Path) -> list[str]:
    log = scratch / FOLDER / "asked"
    return sorted(set(log.read_text().split())) if log.exists() else []
