"""The headers of NVIDIA's installed wheels, as one folder that the compilers search last.

What a compile finds or misses there is recorded under a `<root>`, so installing, upgrading or
removing a wheel recompiles just what depends on it.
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
    """A compiler tried these paths inside that folder."""
    for name in names:
        path = f"<wheels for CUDA {cuda}>/{name}"
        sandbox.note_outside(locate(path) or os.devnull, path, system=True)


def locate(path: str) -> str | None:
    if not (match := _ROOT.fullmatch(path)):
        return None
    top = _tops(int(match[1])).get(match[2])
    return top and top + match[3]


@cache
def _tops(cuda: int) -> dict[str, str]:
    """Where each name at the top of the folder leads. Another CUDA's wheels only fill gaps."""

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
    for name, target in _tops(cuda).items():
        (folder / name).symlink_to(target)
    return str(folder)
