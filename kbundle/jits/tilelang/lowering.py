"""Has TileLang lower a kernel as it always does, and stops short of nvcc."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tilelang.cache.cuda_binary_cache import CUDABinaryCache
from tilelang.contrib import nvcc
from tilelang.cuda import target

from kbundle.hooks.patching import patch
from kbundle.jits.tilelang import releases
from kbundle.jits.traced import setting

_PLACEHOLDER = b"kbundle has the cubin"
_calls: ContextVar[list[Any] | None] = ContextVar("calls", default=None)


@dataclass(frozen=True)
class Lowered:
    """The input that nvcc would get, and the data that TVM wraps around nvcc's result."""

    source: str
    arch: str
    flags: list[str]
    """The flags that follow TileLang's default ones."""
    shared: int
    """The most dynamic shared memory that a launch asks for, as far as that is a constant."""
    head: bytes
    """The bytes of TVM's serialized device module that come before the cubin."""

    def attach(self, host: Any, cubin: bytes) -> None:
        """Attach a cubin to TVM's host module."""
        load = tvm_ffi.get_global_func("ffi.Module.load_from_bytes.cuda")
        host.import_module(load(self.head + _sized(cubin)))


def lower(make: Callable[[], Any]) -> tuple[Any, Lowered] | None:
    """Call `make` with nvcc disabled. Returns its kernel, with no device code, and nvcc's input.

    Returns None unless the device code would have been a single cubin from nvcc.
    """
    with setting(_calls, calls := list[Any]()):
        kernel = make()
    own = releases.own_flags()
    if len(calls) != 1 or calls[0][1] != "cubin" or calls[0][3][: len(own)] != own:
        return None
    (source, _, arch, options), host = calls[0], kernel.artifact.rt_mod
    packed = tvm_ffi.get_global_func("runtime.ModulePackImportsToTensor")(host).numpy().tobytes()
    head = packed.partition(_sized(b"cuda"))[2][8:].removesuffix(_sized(_PLACEHOLDER))
    host.clear_imports()
    functions = kernel.artifact.device_mod.functions.values()
    sizes = (
        getattr(size := f.attrs.get("dyn_shared_memory_buf"), "value", size) for f in functions
    )
    shared = max((size for size in sizes if isinstance(size, int)), default=0)
    return kernel, Lowered(source, " ".join(arch), options[len(own) :], shared, head)


def install() -> None:
    def unless_lowering(stock: Callable[..., Any], instead: Callable[..., Any]) -> Any:
        return lambda *args, **named: (stock if _calls.get() is None else instead)(*args, **named)

    def note(source: str, kind: str, arch: Any, options: list[str], **_: object) -> bytearray:
        if (calls := _calls.get()) is not None:
            calls.append((source, kind, arch, options))
        return bytearray(_PLACEHOLDER)

    patch(nvcc, compile_cuda=unless_lowering(nvcc.compile_cuda, note))
    if releases.STAMPS_THE_TOOLCHAIN:
        patch(nvcc, toolchain_stamp=unless_lowering(nvcc.toolchain_stamp, dict))
    for name in ("load", "save"):
        unused = unless_lowering(getattr(CUDABinaryCache, name), lambda *_: None)
        patch(CUDABinaryCache, **{name: staticmethod(unused)})
    # Without a toolkit, TileLang would conclude that the machine has no GPU.
    patch(target, check_cuda_availability=lambda: True)


def _sized(data: bytes) -> bytes:
    return len(data).to_bytes(8, "little") + data
