"""Makes FlashInfer's packs seem installed in production, where the bundle replaces them.

A pack is a wheel of prebuilt kernels, and this applies only to those that the replay had. Programs
choose kernels by whether they can find a pack, often before they import FlashInfer.
"""

import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from kbundle.hooks.table import JITS
from kbundle.hooks.watching import find
from kbundle.model.builds import Build
from kbundle.providers.captured.answers import Answers
from kbundle.system.versions import installed_version

_NAME = "flashinfer.packs"
_sought: set[str] = set()


def seek(pack: str, answers: Answers, *, is_workload: bool) -> None:
    """Record a pack or stand in for it, just before the program looks for the module `pack`."""
    if pack in _sought:
        return
    _sought.add(pack)
    is_here = find(pack, None) is not None
    # Each release of FlashInfer uses a pack differently, and only the replayed one is known to
    # work.
    if (shipped := was_installed(answers, pack)) == release():
        if not is_here:
            sys.meta_path.append(_EmptyPack(pack, shipped))
    elif is_here and is_workload and not answers.skips(_NAME):
        noted = _presence(pack).giving(release(), answer=release().encode())
        answers.took(noted, f"the package {pack.replace('_', '-')}")


def was_installed(answers: Answers, pack: str) -> str | None:
    """Return the release of FlashInfer that the workloads used, or None if they lacked the pack."""
    found = answers.shipped(_presence(pack))
    return found.code if found else None


def release() -> str:
    return installed_version(*JITS["flashinfer"].distributions)


def _presence(pack: str) -> Build:
    return Build.of("flashinfer", _NAME, {"the pack": pack})


class _EmptyPack:
    """Finds and loads a module with a pack's interface, and none of its files."""

    def __init__(self, name: str, version: str) -> None:
        self._name, self._version = name, version

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == self._name else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Let Python create a plain module."""

    def exec_module(self, module: ModuleType) -> None:
        base = os.environ.get("FLASHINFER_WORKSPACE_BASE") or Path.home()
        cache = Path(base, ".cache/flashinfer")
        # These are where FlashInfer looks when it has no pack.
        cubins = os.environ.get("FLASHINFER_CUBIN_DIR") or str(cache / "cubins")
        vars(module).update(
            __version__=self._version,
            get_cubin_dir=lambda: cubins,
            get_jit_cache_dir=lambda: str(Path(sys.modules["flashinfer"].__path__[0], "data/aot")),
            get_jit_cache_providers=tuple,
        )
