"""Skips TileLang's lowering, and the C compiler, for a `PrimFunc` whose inputs are known."""

import hashlib
import os
import pickle
import platform
import re
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import tilelang
import tvm_ffi
from tilelang.contrib import nvcc
from tilelang.engine.lower import extrac_params
from tilelang.jit.adapter.base import CachedTextSource

from kbundle.jits.reads import Reads, Watcher
from kbundle.jits.tilelang import NAME, describing, headers
from kbundle.jits.tilelang.describing import Origin
from kbundle.jits.tilelang.lowering import Lowered
from kbundle.jits.tilelang.releases import Route
from kbundle.jits.traced import option_inputs, shown, spelled, variable_inputs, variables
from kbundle.model.builds import Build, differences, hidden
from kbundle.model.encoding import digest
from kbundle.model.errors import listing

_BASELINE = ["-march=x86-64"] if platform.machine() == "x86_64" else []
_POSTPROCESSOR = "tilelang_callback_cuda_postproc"
_FLAGS = "tl.device_compile_flags"
_STRING_OR_COMMENT = re.compile(r"""("(?:\\.|[^"\\\n])*"|'\\?.')|//[^\n]*|/\*.*?\*/""", re.DOTALL)

watcher = Watcher(["tilelang", "tvm"])


class Call:
    """A `PrimFunc` with its options, before it is lowered."""

    def __init__(self, func: Any, options: dict[str, Any], route: Route, origin: Origin) -> None:
        self.func, self.options, self.route, self.origin = func, options, route, origin
        self._script = func.script(show_meta=True)
        given = (options["pass_configs"] or {}).items()
        configs = {getattr(name, "value", name): value for name, value in given}
        own = (configs.pop(_FLAGS, None), options["compile_flags"])
        self.flags = [word for each in own for word in _words(each)]
        inputs = {
            "the PrimFunc": hidden(self._script),
            **{f"the argument {n}": shown(str(spelled(v))) for n, v in origin.arguments.items()},
            **option_inputs(f"{name}={value}" for name, value in configs.items()),
            "the option out_idx": options["out_idx"],
            **headers.flag_inputs(headers.without_paths(self.flags)[0]),
            "the target": route.target,
            "the host's target": route.target_host,
            **variable_inputs(variables("TILELANG_", "TL_", "NVCC_")),
            "the release of TileLang": tilelang.__version__,
            "the release of TVM FFI": tvm_ffi.__version__,
            "a compiled library of TileLang's": _libraries(),
        }
        self.build = Build.of(NAME, origin.kernel, inputs, "the processor", "Python")
        if tvm_ffi.get_global_func(_POSTPROCESSOR, allow_missing=True):
            self.build = Build(NAME, origin.kernel, cause="it has a postproc callback")

    def as_of_version_3(self) -> Build:
        """Return this call's build as format version 3 keys it. Such bundles record no reads."""
        given = {name: repr(v) for name, v in self.options.items()}
        targets = [str(self.route.target), str(self.route.target_host)]
        around = variables("TILELANG_", "TL_"), tvm_ffi.__version__, platform.machine(), _sources()
        return Build(NAME, self.origin.kernel, digest([self._script, given, targets, around]))

    def export(self, kernel: Any, lowered: Lowered, reads: Reads) -> dict[str, bytes]:
        """Return the artifacts of a shortcut, from a kernel that has no device code yet."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "host.so")
            kernel.artifact.rt_mod.export_library(str(path), options=["-s", *_BASELINE])
            library = path.read_bytes()
        includes = headers.directives(lowered.source)
        source = _STRING_OR_COMMENT.sub(lambda match: match[1] or " ", lowered.source)
        bare = replace(lowered, source=source, flags=[])
        read = (*reads,), includes, self._headers(includes, lowered.flags)
        return {"library": pickle.dumps((vars(bare), library)), "reads": pickle.dumps(read)}

    def change(self, shipped: Build) -> str:
        """Describe what has changed of all that a shipped build read. The text is empty if none."""
        if not shipped.environment:
            lowered = Lowered(**pickle.loads(shipped.read("version 3"))[0])
            now = describing.definitions_of(lowered, self.origin)[0].digest
            return "" if now == shipped.code else "a header or a variable of nvcc's differs"
        reads, includes, before = pickle.loads(shipped.read("reads"))
        found = differences(before, self._headers(includes, self.flags))
        return listing(found, most=4) if found else watcher.change(Reads(*reads))

    def load(self, shipped: Build, cubin: bytes) -> Any:
        fields, library = pickle.loads(bytes(shipped.artifacts[0].data))
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "host.so")).write_bytes(library)
            kernel = tilelang.JITKernel.from_database(
                self.func,
                CachedTextSource(text=""),
                CachedTextSource(text=fields["source"]),
                str(path),
                extrac_params(self.func),
                **self.route.keywords,
                **self.options,
            )
        Lowered(**fields).attach(kernel.adapter.executable, cubin)
        return kernel

    def _headers(self, includes: str, flags: list[str]) -> dict[str, str]:
        found = headers.included(includes, *headers.without_paths(flags))
        return headers.labelled(headers.digests(found))


def _words(flags: Any) -> list[str]:
    """Split compile flags into words, as TileLang does."""
    listed = [flags] if isinstance(flags, str) else flags
    return list(nvcc.default_compile_options(listed)[len(nvcc.default_compile_options()) :])


@cache
def _libraries() -> str:
    found = sorted(Path(tilelang.__file__).with_name("lib").glob("*.so"))
    return hidden([(path.name, path.stat().st_size) for path in found])


@cache
def _sources() -> str:
    """Return a digest of TileLang's Python files, and of the sizes of its other files.

    The Python counts because it does part of the lowering.
    """
    root, whole = Path(tilelang.__file__).parent, hashlib.sha256(tilelang.__version__.encode())
    for folder, inner, names in os.walk(root):
        inner[:] = sorted({*inner} - {"3rdparty", "src", "__pycache__"})
        for path in (Path(folder, name) for name in sorted(names)):
            content = path.read_bytes() if path.suffix == ".py" else b"%d" % path.stat().st_size
            whole.update(f"{path.name}:{len(content)}:".encode() + content)
    return whole.hexdigest()
