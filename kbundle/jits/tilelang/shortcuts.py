"""Skips TileLang's lowering, and the C compiler, for a `PrimFunc` whose key is known."""

import hashlib
import os
import pickle
import platform
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import tilelang
import tvm_ffi
from tilelang.engine.lower import extrac_params
from tilelang.jit.adapter.base import CachedTextSource

from kbundle.jits.tilelang.lowering import Lowered
from kbundle.jits.traced import variables
from kbundle.model.encoding import digest

_BASELINE = ["-march=x86-64"] if platform.machine() == "x86_64" else []
_POSTPROCESSOR = "tilelang_callback_cuda_postproc"


def key_of(func: Any, options: dict[str, Any]) -> str | None:
    """It covers all that the lowering reads. None if that runs a function of the program's."""
    if tvm_ffi.get_global_func(_POSTPROCESSOR, allow_missing=True):
        return None
    context = options["backend_context"]
    given = {name: repr(value) for name, value in options.items() if name != "backend_context"}
    targets = [str(context.target), str(context.target_host)]
    around = variables("TILELANG_", "TL_"), tvm_ffi.__version__, platform.machine(), _sources()
    return digest([func.script(show_meta=True), given, targets, around])


def export(kernel: Any, lowered: Lowered) -> bytes:
    """Of a kernel that has no code for the device yet."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "host.so")
        kernel.artifact.rt_mod.export_library(str(path), options=["-s", *_BASELINE])
        return pickle.dumps((vars(lowered), path.read_bytes()))


def unpack(data: bytes) -> tuple[Lowered, bytes]:
    fields, library = pickle.loads(data)
    return Lowered(**fields), library


def load(func: Any, options: dict[str, Any], lowered: Lowered, library: bytes, cubin: bytes) -> Any:
    context = options["backend_context"]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "host.so")).write_bytes(library)
        kernel = tilelang.JITKernel.from_database(
            func,
            CachedTextSource(text=""),
            CachedTextSource(text=lowered.source),
            str(path),
            extrac_params(func),
            context.target,
            context.target_host,
            execution_backend="tvm_ffi",
            **options,
        )
    lowered.attach(kernel.adapter.executable, cubin)
    return kernel


@cache
def _sources() -> str:
    """Its Python, since the lowering is partly that, and the sizes of its compiled libraries."""
    root, whole = Path(tilelang.__file__).parent, hashlib.sha256(tilelang.__version__.encode())
    for folder, inner, names in os.walk(root):
        inner[:] = sorted({*inner} - {"3rdparty", "src", "__pycache__"})
        for path in (Path(folder, name) for name in sorted(names)):
            content = path.read_bytes() if path.suffix == ".py" else b"%d" % path.stat().st_size
            whole.update(f"{path.name}:{len(content)}:".encode() + content)
    return whole.hexdigest()
