"""Describes a lowered kernel as a specialization, whose definitions are nvcc's input."""

import hashlib
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tilelang.contrib import nvcc

from kbundle.jits.names import importable, name_of, place_of
from kbundle.jits.tilelang import NAME, headers
from kbundle.jits.tilelang.lowering import Lowered
from kbundle.jits.traced import constant, spelled, variables
from kbundle.model.definitions import Definitions
from kbundle.model.specializations import Specialization
from kbundle.model.targets import Target
from kbundle.system.frames import calling_line
from kbundle.system.stand_ins import real_program


@dataclass(frozen=True)
class Origin:
    """Where a `PrimFunc` came from."""

    kernel: str
    place: tuple[str, int]
    arguments: Mapping[str, Any]

    @classmethod
    def of_call(cls, function: Any, arguments: Mapping[str, Any]) -> "Origin":
        return cls(name_of(function), place_of(function), arguments)

    @classmethod
    def of_function(cls, func: Any) -> "Origin":
        """Return the origin of a `PrimFunc` that the program made without `tilelang.jit`."""
        file, line = (
            (str(span.source_name.name), span.line) if (span := func.span) else calling_line()
        )
        modules = (n for n, m in [*sys.modules.items()] if vars(m or sys).get("__file__") == file)
        module = importable(next(modules, Path(file).stem))
        return cls(f"{module}.{func.attrs['global_symbol']}", (file, line), {})


def definitions_of(lowered: Lowered, origin: Origin) -> tuple[Definitions, dict[str, str]]:
    """Return a kernel's definitions, and the real paths in its flags. Raises Unfollowable."""
    flags, files = headers.without_paths(lowered.flags)
    found = headers.included(lowered.source, flags, files)
    payload = {
        "source": lowered.source,
        "arch": lowered.arch,
        "flags": flags,
        "headers": headers.digests(found),
        "variables": variables("NVCC_"),
        "shared": lowered.shared,
    }
    places = {name: (path, 1) for name, path in found.items() if not name.startswith(headers.OWN)}
    return Definitions.of(payload, {origin.kernel: origin.place, **places}), files


def specialization(func: Any, lowered: Lowered, origin: Origin) -> Specialization:
    definitions, files = definitions_of(lowered, origin)
    shown = {name: spelled(v) for name, v in origin.arguments.items()}
    for buffer in func.buffer_map.values():
        shown[str(buffer.name)] = f"{buffer.dtype}({','.join(map(str, buffer.shape))})"
    return Specialization(
        NAME,
        Target.parse(lowered.arch.rpartition("=")[2]),
        definitions,
        origin.kernel,
        {name: constant(value) for name, value in shown.items()},
        assembler=_nvcc(),
        files=files,
        is_traced=True,
    )


@cache
def _nvcc() -> str | None:
    """Return a digest of nvcc, or None if there is none, as in production.

    The digest keeps a build from taking another nvcc's code out of kbundle's cache.
    """
    with suppress(RuntimeError, OSError):
        if real := real_program(nvcc.get_nvcc_compiler()):
            return hashlib.sha256(Path(real).read_bytes()).hexdigest()[:16]
    return None
