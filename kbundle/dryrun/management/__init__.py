"""Stand-ins for NVML and nvidia-smi, which report the recipe's device in a dry run.

Both stand-ins read one variable, so one compiled library serves every card. GPU number `i` has the
UUID whose bytes are "kbundle-dry-run" and then `i`, and is device 0 on PCI bus `i + 1`.
"""

import ctypes
import os
import shlex
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from kbundle.dryrun.building import CannotBuild, built, link
from kbundle.model.cards import card_of
from kbundle.model.devices import Profile

DRIVER_RELEASE = "595.00"
CUDA_VERSION = 13020

_SOURCES = Path(__file__).parent
_NVML = "libnvidia-ml.so.1"


def environment(
    profile: Profile, gpus: int, scratch: Path, inherited: Mapping[str, str]
) -> dict[str, str]:
    """Put the stand-ins in `scratch`, and return the variables that lead a workload to them.

    NVML is left out if it cannot be compiled.
    """
    folder = scratch.absolute() / "management"
    folder.mkdir(parents=True, exist_ok=True)
    _write_nvidia_smi(folder / "nvidia-smi")
    variables = {
        "KBUNDLE_DRY_GPUS": _description(profile, gpus),
        "PATH": _prepended(folder, inherited.get("PATH", os.defpath)),
    }
    with suppress(CannotBuild):
        library = _nvml()
        for name in (_NVML, "libnvidia-ml.so"):
            (folder / name).unlink(missing_ok=True)
            (folder / name).symlink_to(library)
        variables["LD_LIBRARY_PATH"] = _prepended(folder, inherited.get("LD_LIBRARY_PATH", ""))
    return variables


def load(profile: Profile, gpus: int) -> None:
    """Load the stand-in for NVML into this process. Raises CannotBuild.

    This is for a process whose launcher may have dropped the variables of `environment`.
    """
    os.environ["KBUNDLE_DRY_GPUS"] = _description(profile, gpus)
    ctypes.CDLL(str(_nvml()))


def _nvml() -> Path:
    return built(_NVML, _SOURCES, lambda to: link(to / _NVML, _SOURCES / "nvml.c")) / _NVML


def _description(profile: Profile, gpus: int) -> str:
    """Describe the GPUs for nvml.c and smi.py. The name comes last, because it has spaces."""
    card = card_of(profile)
    figures = card.memory_gib << 10, card.clock_mhz, card.memory_clock_mhz, card.bus_bits
    links = card.nvlinks, int(card.has_peer_access)
    words = DRIVER_RELEASE, CUDA_VERSION, gpus, *links, profile.sm, *figures, profile.name
    return " ".join(map(str, words))


def _write_nvidia_smi(path: Path) -> None:
    # A #! line cannot hold a long path or a space. The flags keep start-up hooks from running.
    command = shlex.join([sys.executable, "-I", "-S", str(_SOURCES / "smi.py")])
    path.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    path.chmod(0o755)


def _prepended(folder: Path, rest: str) -> str:
    # An empty element would stand for the current folder.
    return f"{folder}{os.pathsep}{rest}" if rest else str(folder)
