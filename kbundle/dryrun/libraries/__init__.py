"""Stand-ins for NVIDIA's C libraries, under which the CUDA build of torch runs with no GPU.

They implement only NVIDIA's documented interfaces. They must be loaded before torch, because the
first library loaded with a soname is the one that the loader uses from then on.
"""

import ctypes
import os
from collections.abc import Mapping
from pathlib import Path

from kbundle.dryrun.building import CannotBuild
from kbundle.dryrun.libraries import assembly, bindings, copies
from kbundle.dryrun.management import CUDA_VERSION
from kbundle.model.cards import attributes_of, card_of
from kbundle.model.devices import Profile

_TORCH_FIRST = "Put `import torch` before whatever loads it, and take it out of LD_PRELOAD"


def environment(profile: Profile, gpus: int, inherited: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that lead any process to the stand-in driver. Raises CannotBuild."""
    folder = str(assembly.driver())
    attributes = " ".join(f"{name}={value}" for name, value in attributes_of(profile).items())
    card = card_of(profile)
    machine = f"{CUDA_VERSION} {gpus} {card.memory_gib << 30} {card.peer_link:d} {profile.name}"
    others = [entry for entry in inherited.get("LD_LIBRARY_PATH", "").split(os.pathsep) if entry]
    return {
        "KBUNDLE_DRY_DRIVER": f"{machine}|{attributes}",
        "LD_LIBRARY_PATH": os.pathsep.join(dict.fromkeys([folder, *others])),
        "TRITON_LIBCUDA_PATH": folder,
    }


def load_driver(profile: Profile, gpus: int) -> None:
    """Load the stand-in driver into this process, building it if need be. Raises CannotBuild."""
    os.environ.update(environment(profile, gpus, os.environ))
    if not (loaded := _loaded(assembly.DRIVER)):
        ctypes.CDLL(os.path.join(os.environ["TRITON_LIBCUDA_PATH"], assembly.DRIVER))
    elif not hasattr(loaded, "dry_driver"):
        raise CannotBuild(f"another {assembly.DRIVER} was loaded before torch", _TORCH_FIRST)


def load_for(torch_folder: Path) -> None:
    """Load the stand-ins for the libraries that this torch links, over the driver that is loaded.

    If this raises CannotBuild, none of them has been loaded.
    """
    paths = assembly.for_torch(torch_folder, assembly.driver())
    if real := next((path.name for path in paths if _loaded(path.name)), None):
        raise CannotBuild(f"NVIDIA's {real} was loaded before torch", _TORCH_FIRST)
    for path in paths:
        # Bind lazily: the driver need not export every function that the runtime forwards to it.
        if not _dlopen(os.fsencode(path), os.RTLD_LAZY | os.RTLD_GLOBAL):
            ctypes.CDLL(str(path))  # This fails too, and raises the loader's message.
    bindings.redirect_to(paths[0])
    copies.redirect_to(paths)


def _loaded(soname: str) -> ctypes.CDLL | None:
    handle = _dlopen(soname.encode(), os.RTLD_LAZY | os.RTLD_NOLOAD)
    return ctypes.CDLL(soname, handle=handle) if handle else None


_dlopen = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int)(
    ("dlopen", ctypes.CDLL(None))
)
