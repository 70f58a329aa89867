"""Logs every path that nvcc's preprocessor tries, by preloading a small library.

The host compiler builds that library. `-M` would not do: it lists no path that was tried and not
found, and nothing after an error.
"""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from kbundle.compiler.cuda.toolkit import NVCC_ROOT, CompilerBinary
from kbundle.compiler.jobs import CrashError
from kbundle.compiler.sandbox import PRIVATE, ROOT, Sandbox
from kbundle.compiler.source_files import tidied
from kbundle.model.encoding import digest

_LOG = f"{PRIVATE}lookups"


@contextmanager
def watching(sandbox: Sandbox, nvcc: CompilerBinary, host: CompilerBinary) -> Iterator[str]:
    """Yield the library to preload. When the block ends, record the tried paths in `sandbox`."""
    library = _library(sandbox.scratch, host.path)
    (log := Path(_LOG)).write_bytes(b"")
    yield sandbox.mount(os.path.basename(library), library)
    paths = set(os.fsdecode(log.read_bytes()).split("\0"))
    sandbox.note(paths)
    for path in map(tidied, paths):
        if path.startswith("/") and not path.startswith(("/proc/", "/dev/", f"{sandbox.scratch}/")):
            name = path
            if path.startswith(f"{nvcc.prefix}/"):
                name = NVCC_ROOT + path.removeprefix(nvcc.prefix)
            system = name.startswith((NVCC_ROOT, "/usr/", f"{host.prefix}/"))
            sandbox.note_outside(path, name, system=system)


@cache
def _library(scratch: Path, host: str) -> str:
    library = str(scratch / f"lookups-{digest(host)[:8]}.so")
    source, macros = f"{__file__[:-3]}.cpp", (f'-DROOT="{ROOT}"', f'-DLOG="{_LOG}"')
    command = [host, "-shared", "-fPIC", "-nodefaultlibs", *macros, source, "-o", library, "-lc"]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise CrashError(f"{host} cannot build a shared library: {done.stderr.strip()[-300:]}")
    return library
