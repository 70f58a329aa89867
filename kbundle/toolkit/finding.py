"""Finds the real build tools as libraries do, or else makes a toolkit from NVIDIA's wheels."""

import glob
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from kbundle.system.stand_ins import real_program
from kbundle.system.versions import ABSENT, installed_version, release

_RUNTIME = "nvidia-cuda-runtime"
_COMPILER = ("nvidia-cuda-nvcc", "nvidia-nvvm", "nvidia-cuda-crt")
"""These wheels work only with the runtime's headers of their own minor release."""


@dataclass(frozen=True)
class Tools:
    nvcc: str | None
    ninja: str | None
    cxx: str | None
    root: str | None
    """The folder of nvcc's toolkit."""

    @classmethod
    def find(cls, environment: Mapping[str, str]) -> "Tools":
        nvcc = next(filter(None, map(real_program, _places(environment))), None)
        ninja, cxx = (_which(n, environment) for n in ("ninja", environment.get("CXX") or "c++"))
        return cls(
            nvcc and os.path.abspath(nvcc), real_program(ninja), real_program(cxx), root_of(nvcc)
        )

    def links(self) -> dict[str, str]:
        """Return the real path for each entry of a complete toolkit. Wheels fill any gaps."""
        if not self.root:
            return {}
        roots = [
            self.root,
            *glob.glob(f"{glob.escape(self.root)}/targets/*-linux"),
            *self._wheels(),
        ]
        found = {name: f"{self.root}/{name}" for name in os.listdir(self.root)}
        for place, names in {"include": ["include"], "lib64": ["lib64", "lib"]}.items():
            folders = [f"{root}/{name}" for root in roots for name in names]
            files = {n: f"{f}/{n}" for f in reversed(folders) for n in _listed(f)}
            # A wheel has libcudart.so.13, and not the name that a linker looks for.
            files = {re.sub(r"\.so\.\d+$", ".so", n): path for n, path in files.items()} | files
            if files.keys() - _listed(f"{self.root}/{place}"):
                found.pop(place, None)
                found |= {f"{place}/{name}": path for name, path in files.items()}
        found.pop("bin", None)
        others = (name for name in _listed(f"{self.root}/bin") if name not in ("nvcc", "ninja"))
        return found | {f"bin/{name}": f"{self.root}/bin/{name}" for name in others}

    def _wheels(self) -> Iterator[str]:
        """Yield the folders of NVIDIA's wheels for the same major release of CUDA."""
        header = Path(self.root or "", "include/cuda_runtime_api.h")
        text = header.read_bytes() if header.exists() else b""
        if not (version := re.search(rb"#define CUDART_VERSION +(\d+)", text)):
            return
        if (major := int(version[1]) // 1000) >= 13:
            yield from _on_path(f"nvidia/cu{major}")
        elif installed_version(f"{_RUNTIME}-cu{major}") != ABSENT:
            yield from _on_path("nvidia/cu[a-z]*")


def why_no_toolkit() -> str:
    """Explain why no nvcc was found, and say what to install."""
    if (runtime := installed_version(_RUNTIME)) == ABSENT:
        return "There is no nvcc. Install the CUDA toolkit, and set CUDA_HOME to its folder."
    wanted = "{}.{}".format(*release(runtime))
    mixed = (f"{name} is {found}" for name, found in _mismatched_wheels().items())
    return (
        f"There is no CUDA toolkit, and NVIDIA's wheels make none for the {wanted} runtime: "
        f"{', '.join(mixed) or 'KBUNDLE_NVCC rules them out'}. "
        f"Run `pip install 'cuda-toolkit[nvcc,cccl,crt,nvvm]=={wanted}.*'`."
    )


def root_of(nvcc: str | None) -> str | None:
    """Return the folder of the toolkit that an nvcc belongs to.

    If `nvcc` is a script or a link in another folder, nvcc itself is asked.
    """
    if not nvcc:
        return None
    folder = os.path.dirname(os.path.realpath(nvcc))
    if not os.path.exists(f"{folder}/nvcc.profile"):
        said = subprocess.run([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True)
        if here := re.search(rb"_HERE_=(.*)", said.stderr):
            folder = os.path.realpath(os.fsdecode(here[1]))
    return os.path.dirname(folder)


def _places(environment: Mapping[str, str]) -> Iterator[str | None]:
    if "KBUNDLE_NVCC" in environment:
        yield _which(environment["KBUNDLE_NVCC"], environment)
        return
    homes = filter(None, map(environment.get, ("CUDA_HOME", "CUDA_PATH")))
    yield from (f"{home}/bin/nvcc" for home in homes)
    yield from (_which("nvcc", environment), "/usr/local/cuda/bin/nvcc")
    if (wheel := next(_on_path("nvidia/cu*/bin/nvcc"), None)) and not _mismatched_wheels():
        yield wheel


def _mismatched_wheels() -> dict[str, str]:
    """Return the release of each wheel that is missing or does not match the CUDA runtime's."""
    wanted = release(installed_version(_RUNTIME))
    found = {name: installed_version(name) for name in _COMPILER}
    found = {
        name: version for name, version in found.items() if release(version) != wanted or not wanted
    }
    if installed_version("nvidia-cuda-cccl") == ABSENT:
        found["nvidia-cuda-cccl"] = ABSENT
    return found


def _which(program: str, environment: Mapping[str, str]) -> str | None:
    return shutil.which(program, path=environment.get("PATH", os.defpath)) if program else None


def _on_path(pattern: str) -> Iterator[str]:
    for folder in filter(os.path.isabs, sys.path):
        yield from sorted(glob.glob(os.path.join(glob.escape(folder), pattern)))


def _listed(folder: str) -> set[str]:
    return (
        {name for name in os.listdir(folder) if name[0] != "_"} if os.path.isdir(folder) else set()
    )
