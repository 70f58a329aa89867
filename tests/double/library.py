"""Compiles the double into a libcuda.so.1, and points child processes at it."""

import functools
import hashlib
import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from cuda.pathfinder import find_nvidia_header_directory
from filelock import FileLock

from tests.double.gpus import DRIVER_VERSION, H100, Gpu, describe

SONAME = "libcuda.so.1"
SOURCES = Path(__file__).parent / "driver"
FLAGS = ["-std=gnu11", "-O1", "-g", "-Wall", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden"]
LINKER_FLAGS = f"-Wl,-soname,{SONAME},-Bsymbolic,--no-undefined"


@functools.cache
def build() -> Path:
    """Returns a folder with libcuda.so.1 in it. Of processes that race for it, one compiles."""
    include = find_nvidia_header_directory("cudart")
    if include is None:
        raise RuntimeError("the driver double needs cuda.h: install the cu13 or cu12 extra")
    header = Path(include, "cuda.h")
    inputs = [Path(__file__), header, *sorted(SOURCES.glob("*.[ch]"))]
    digest = hashlib.sha256(b"\0".join(path.read_bytes() for path in inputs)).hexdigest()
    folder = Path(tempfile.gettempdir(), f"cuda-double-{os.getuid()}-{digest[:16]}")
    folder.mkdir(mode=0o700, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / SONAME).exists():
            _compile(header, folder)
    return folder


def environment(
    gpus: Sequence[Gpu] = (H100,), driver_version: int = DRIVER_VERSION, *, quiet: bool = False
) -> dict[str, str]:
    """Returns the variables to add to a child's environment, to make the double its driver."""
    search_path = [str(build()), os.environ.get("LD_LIBRARY_PATH")]
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, search_path)),
        "TRITON_LIBCUDA_PATH": str(build()),
        "CUDA_DOUBLE_GPUS": describe(gpus),
        "CUDA_DOUBLE_VERSION": str(driver_version),
        "CUDA_DOUBLE_QUIET": str(int(quiet)),
    }


def _compile(header: Path, folder: Path) -> None:
    (folder / "errors.inc").write_text(_error_table(header))
    partial, link = folder / "partial", folder / "libcuda.so"
    includes = ["-isystem", header.parent, "-I", folder]
    sources = sorted(SOURCES.glob("*.c"))
    subprocess.run(["cc", *FLAGS, LINKER_FLAGS, *includes, *sources, "-o", partial], check=True)
    link.unlink(missing_ok=True)
    link.symlink_to(SONAME)
    partial.rename(folder / SONAME)


def _error_table(header: Path) -> str:
    names = re.findall(r"\n\s*(CUDA_SUCCESS|CUDA_ERROR_\w+)\s*=", header.read_text("latin-1"))
    texts = (name.removeprefix("CUDA_ERROR_").replace("_", " ").lower() for name in names)
    return "".join(
        f'{{{name}, "{name}", "{text}"}},\n' for name, text in zip(names, texts, strict=True)
    )
