"""Merges the headers of NVIDIA's installed wheels into one folder that compilers search last.

Each path that a compile tries there is recorded under the label `<wheels for CUDA N>`. So
installing, upgrading or removing a wheel recompiles only what depends on that wheel.
"""

import glob
import os
import re
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from kbundle.compiler.sandbox import Sandbox

_ROOT = re.compile(r"<wheels for CUDA (\d+)>/([^/]+)(.*)")


def mount(sandbox: Sandbox, cuda: int) -> str:
    return sandbox.mount(f"wheels{cuda}", _merged(sandbox.scratch, cuda))


def note(sandbox: Sandbox, cuda: int, names: Iterable[str]) -> None:
    """Record that a compiler tried these paths inside the merged folder."""
    for name in names:
        path = f"<wheels for CUDA {cuda}>/{name}"
        sandbox.note_outside(locate(path) or os.devnull, path, system=True)


def locate(path: str) -> str | None:
    if not (match := _ROOT.fullmatch(path)):
        return None
    top = _top_level_paths(int(match[1])).get(match[2])
    return top and top + match[3]


@cache
def _top_level_paths(cuda: int) -> dict[str, str]:
    """Map each name at the top of the merged folder to its real path.

    Wheels for another major version of CUDA supply only the names that are still missing.
    """

    def rank(folder: str) -> int:
        release = re.search(r"/cu(\d+)/include$", folder)
        return 1 if not release else 0 if int(release[1]) == cuda else 2

    patterns = (os.path.join(glob.escape(os.path.abspath(p)), "nvidia/*/include") for p in sys.path)
    tops: dict[str, str] = {}
    for folder in sorted((f for pattern in patterns for f in sorted(glob.glob(pattern))), key=rank):
        for name in os.listdir(folder):
            tops.setdefault(name, os.path.join(folder, name))
    return tops


@cache
def _merged(scratch: Path, cuda: int) -> str:
    (folder := scratch / f"wheels{cuda}").mkdir()
    for name, target in _top_level_paths(cuda).items():
        (folder / name).symlink_to(target)
    return str(folder)
