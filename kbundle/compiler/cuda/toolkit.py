"""Finds NVRTC and its headers, and names their versions without compiling anything."""

import hashlib
import mmap
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from kbundle.compiler.jobs import Toolchain

_IDENTIFYING = ("cuda_runtime_api.h", "cuda_fp16.hpp", "cuda_bf16.hpp", "cuda/std/__cccl/version.h")


@dataclass(frozen=True)
class NvrtcToolkit:
    version: tuple[int, int]
    include: tuple[str, ...]
    toolchain: Toolchain


@cache
def find_nvrtc() -> NvrtcToolkit | None:
    from cuda import pathfinder
    from cuda.bindings import nvrtc

    try:
        library = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
        _, major, minor = nvrtc.nvrtcVersion()
    except (RuntimeError, OSError):
        return None
    include = [pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "cccl")]
    if not (include[0] and Path(include[0], "crt").is_dir()):
        include.append(pathfinder.find_nvidia_header_directory("nvcc"))
    folders = tuple(dict.fromkeys(filter(None, include)))
    toolchain = {"nvrtc": _release(library, f"{major}.{minor}"), "headers": _headers(folders)}
    return NvrtcToolkit((major, minor), folders, toolchain)


def _release(library: str, version: str) -> str:
    """The API gives no patch number, but the banner that the library puts on its PTX does."""
    with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as image:
        start = image.find(f"release {version}, V".encode())
        match = re.search(rb"V([\d.]+)", image[start : start + 40]) if start >= 0 else None
        return match[1].decode() if match else f"{version} ({len(image)} bytes)"


def _headers(folders: tuple[str, ...]) -> str:
    paths = (Path(folder, name) for name in _IDENTIFYING for folder in folders)
    text = b"".join(path.read_bytes() for path in paths if path.is_file())
    runtime = re.search(rb"#define CUDART_VERSION +(\d+)", text)
    release = f"{int(runtime[1]) // 1000}.{int(runtime[1]) % 1000 // 10}" if runtime else "none"
    return f"{release} ({hashlib.sha256(text).hexdigest()[:8]})"
