"""Compiles CUDA kernels for the host and runs them, to check their arithmetic without a GPU.

It covers barriers, shared memory, `__shfl_xor_sync` and the headers in `include/`. A kernel's
`extern __shared__` array must be `float dynamic_shared[]`. Threads never run at the same time, so
it says nothing about speed and finds only some races.
"""

import ctypes
import functools
import itertools
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

import pytest

HERE = Path(__file__).parent
COMPILER = shutil.which("c++")

FLAGS = [
    "-std=c++17",
    "-O1",
    "-fPIC",
    "-fno-strict-aliasing",
    "-U_FORTIFY_SOURCE",  # A fortified longjmp refuses to change stacks.
]

Dim3 = ctypes.c_uint * 3


class HostError(Exception):
    """A kernel did not compile, or broke a rule of the CUDA execution model."""


class _Entry(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("call", ctypes.c_void_p),
        ("sizes", ctypes.POINTER(ctypes.c_uint)),
    )


def require_compiler() -> None:
    if COMPILER is None:
        pytest.skip("running kernels on the host needs a C++ compiler, and `c++` is not on PATH")


class HostProgram:
    """The `entries` of one source file, such as `"gemm<float, 64>"`, compiled once.

    `symbols` maps each entry's linker symbol, which is also its symbol in a cubin, to the entry.
    """

    def __init__(
        self,
        source: Path,
        include: Sequence[Path],
        defines: Mapping[str, object],
        entries: Sequence[str],
    ) -> None:
        require_compiler()
        self._library = _build(source, include, defines, entries)
        self._library.shim_symbol.restype = ctypes.c_char_p
        self._library.shim_launch.restype = ctypes.c_char_p
        table = (_Entry * len(entries)).in_dll(self._library, "shim_entries")
        self._entries = dict(zip(entries, table, strict=True))
        self._running = threading.Lock()
        self.symbols = {
            self._library.shim_symbol(ctypes.byref(entry)).decode(): name
            for name, entry in self._entries.items()
        }

    def launch(
        self,
        entry: str,
        grid: Sequence[int],
        block: Sequence[int],
        shared: int,
        arguments: Sequence[bytes],
    ) -> None:
        """Runs one kernel to its end. Pointers among the arguments are host addresses."""
        kernel = self._entries[entry]
        expected = list(itertools.takewhile(bool, kernel.sizes))
        given = [len(argument) for argument in arguments]
        if given != expected:
            raise HostError(f"{entry} takes arguments of {expected} bytes, not {given}")
        values = (ctypes.c_char_p * len(arguments))(*arguments)
        with self._running:
            error = self._library.shim_launch(
                ctypes.byref(kernel), _dim3(grid), _dim3(block), shared, values
            )
        if error:
            raise HostError(f"{entry}: {error.decode()}")


def _dim3(extents: Sequence[int]) -> ctypes.Array[ctypes.c_uint]:
    return Dim3(*(*extents, 1, 1)[:3])


def _build(
    source: Path, include: Sequence[Path], defines: Mapping[str, object], entries: Sequence[str]
) -> ctypes.CDLL:
    table = ",\n".join(f"    shim::entry(&{entry})" for entry in entries)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "scheduler.o").write_bytes(_scheduler())
        (folder / "program.cpp").write_text(
            '#include "entry.h"\n'
            f'#include "{source.resolve()}"\n'
            f"shim::Entry shim_entries[] = {{\n{table}\n}};\n"
        )
        _compile(
            *(f"-I{path}" for path in include),
            *(f"-D{k}={int(v) if isinstance(v, bool) else v}" for k, v in defines.items()),
            "-shared",
            folder / "program.cpp",
            folder / "scheduler.o",
            "-ldl",
            f"-o{folder / 'program.so'}",
        )
        return ctypes.CDLL(str(folder / "program.so"))


@functools.cache
def _scheduler() -> bytes:
    with tempfile.TemporaryDirectory() as name:
        output = Path(name, "scheduler.o")
        _compile("-c", HERE / "scheduler.cpp", f"-o{output}")
        return output.read_bytes()


def _compile(*arguments: str | Path) -> None:
    command = [COMPILER, *FLAGS, f"-I{HERE / 'include'}", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise HostError(result.stderr)
