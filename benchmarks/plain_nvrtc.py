"""The baseline: one NVRTC program for one candidate, with nothing of kbundle's in it."""

from collections.abc import Sequence
from pathlib import Path

from cuda import pathfinder
from cuda.bindings import nvrtc


def compile_one(source: Path, entry: str, target: str, options: Sequence[str] = ()) -> bytes:
    toolkit = (pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "cccl"))
    folders = [source.parent / "include", *toolkit]
    words = [f"-arch={target}", "--no-cache", *(f"-I{folder}" for folder in folders), *options]
    _, program = nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], [])
    nvrtc.nvrtcAddNameExpression(program, entry.encode())
    (status,) = nvrtc.nvrtcCompileProgram(program, len(words), [word.encode() for word in words])
    if status:
        raise RuntimeError(f"NVRTC rejected {entry}: {status}")
    cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, cubin)
    nvrtc.nvrtcDestroyProgram(program)
    return bytes(cubin)
