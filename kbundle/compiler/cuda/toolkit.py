"""Finds NVRTC, nvcc and their headers, and names their versions without compiling anything."""

import hashlib
import mmap
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from kbundle.compiler.jobs import Toolchain
from kbundle.model.recipe import Program
from kbundle.system.stand_ins import real_program
from kbundle.system.versions import ABSENT

STAND_INS = str(Path(__file__).with_name("include"))
HOST = "host compiler"
NVCC_ROOT = "<nvcc>"
_NEEDED_VARIABLES = (
    *("PATH", "LD_LIBRARY_PATH", "TMPDIR", "HOME"),
    *("KBUNDLE_NVCC", "NVCC_CCBIN", "CXX", "CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"),
)
_IDENTIFYING = ("cuda_runtime_api.h", "cuda_fp16.hpp", "cuda_bf16.hpp", "cuda/std/__cccl/version.h")


@dataclass(frozen=True)
class NvrtcToolkit:
    version: tuple[int, int]
    include: tuple[str, ...]
    toolchain: Toolchain
    library: str


@dataclass(frozen=True)
class CompilerBinary:
    path: str
    version: str

    @property
    def prefix(self) -> str:
        """The installation's folder, which holds `bin`."""
        return os.path.dirname(os.path.dirname(os.path.realpath(self.path)))


@contextmanager
def plain_environment() -> Iterator[None]:
    """Keep only the environment variables that locate the tools, until the block ends.

    The compilers read many other variables, and no cache key covers those.
    """
    before = os.environ.copy()
    os.environ.clear()
    os.environ.update({n: before[n] for n in _NEEDED_VARIABLES if n in before}, LC_ALL="C")
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def find_nvcc() -> CompilerBinary | None:
    """Find nvcc. KBUNDLE_NVCC overrides the search, and if it is empty there is no nvcc."""
    if (chosen := os.environ.get("KBUNDLE_NVCC")) is None:
        # PATH goes first: pathfinder's last resort starts another Python.
        chosen = real_program(shutil.which("nvcc")) or _installed_nvcc()
    return _identify(shutil.which(chosen), r"release [\d.]+, V([\d.]+)") if chosen else None


def find_host(tool: str) -> CompilerBinary | None:
    """Find the compiler that nvcc preprocesses with.

    `tool` is HOST, followed by the value of `-ccbin` if the program has that option.
    """
    if chosen := tool.removeprefix(HOST).strip() or os.environ.get("NVCC_CCBIN"):
        names = [os.path.join(chosen, "g++") if os.path.isdir(chosen) else chosen]
    else:
        names = ["g++", "c++", os.environ.get("CXX", "clang++")]
    return _identify(next(filter(None, map(shutil.which, names)), None), r" (\d+\.\d+\.\d+)\s")


def host_tool(program: Program) -> str:
    named = [o.partition("=")[2] for o in program.options if o.startswith("--compiler-bindir=")]
    return " ".join([HOST, *named[-1:]])


def nvcc_tools(program: Program) -> Toolchain:
    if (nvcc := find_nvcc()) is None:
        return {"nvcc": ABSENT}
    host = find_host(tool := host_tool(program))
    return {"nvcc": nvcc.version, tool: host.version if host else ABSENT}


def missing_tool_remedy(tools: Toolchain) -> str | None:
    """Say how to install the first of `nvcc_tools` that is absent. Return None if none is."""
    remedies = {
        "nvcc": "install nvcc (kbundle's `nvcc` extra has it)",
        HOST: "install g++, which nvcc needs",
    }
    absent = next((tool for tool, version in tools.items() if version == ABSENT), None)
    if absent is None:
        return None
    if absent == "nvcc" and (chosen := os.environ.get("KBUNDLE_NVCC")):
        return f"correct KBUNDLE_NVCC, since {chosen} is not a working nvcc"
    return remedies.get(absent, f"install the {absent}, which -ccbin names")


@cache
def _installed_nvcc() -> str | None:
    from cuda import pathfinder

    try:
        found: str | None = pathfinder.find_nvidia_binary_utility("nvcc")
    except (RuntimeError, OSError):
        return None
    return found


@cache
def _identify(path: str | None, pattern: str) -> CompilerBinary | None:
    if path is None:
        return None
    try:
        answer = subprocess.run([path, "--version"], capture_output=True, stdin=subprocess.DEVNULL)
    except OSError:
        return None
    match = re.search(pattern, answer.stdout.decode(errors="replace"))
    return CompilerBinary(os.path.abspath(path), match[1]) if match else None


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
    return NvrtcToolkit((major, minor), folders, toolchain, library)


def _release(library: str, version: str) -> str:
    """Read NVRTC's full version from the banner that it puts on PTX. The API omits the patch."""
    with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as image:
        start = image.rfind(f"release {version}, V".encode())
        match = re.search(rb"V([\d.]+)", image[start : start + 40]) if start >= 0 else None
        return match[1].decode() if match else f"{version} ({len(image)} bytes)"


def _headers(folders: tuple[str, ...]) -> str:
    paths = (Path(folder, name) for name in _IDENTIFYING for folder in folders)
    text = b"".join(path.read_bytes() for path in paths if path.is_file())
    runtime = re.search(rb"#define CUDART_VERSION +(\d+)", text)
    release = f"{int(runtime[1]) // 1000}.{int(runtime[1]) % 1000 // 10}" if runtime else "none"
    # Each of NVIDIA's wheels adds its headers to these folders.
    names = sorted(name for folder in folders for name in os.listdir(folder) if name[0] != "_")
    return f"{release} ({hashlib.sha256(text + os.fsencode(' '.join(names))).hexdigest()[:8]})"
