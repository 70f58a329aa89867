"""NVRTC, through cuda.bindings. A program takes many name expressions and parses headers once."""

from collections.abc import Sequence
from typing import Any

from cuda.bindings import nvrtc

from kbundle.compiler.cuda import program, signatures
from kbundle.compiler.cuda.batch import Attempt
from kbundle.compiler.cuda.toolkit import find_nvrtc
from kbundle.compiler.jobs import CrashError, Unit
from kbundle.compiler.sandbox import Sandbox
from kbundle.model.errors import RecipeError

_NVCC_ONLY = (
    "--expt-relaxed-constexpr",
    "--extended-lambda",
    "--Xcudafe",
    "--Werror",
    "--compiler-bindir",
)
_Result = nvrtc.nvrtcResult


class Nvrtc:
    def __init__(self, unit: Unit, sandbox: Sandbox) -> None:
        toolkit = find_nvrtc()
        assert toolkit is not None
        self.toolchain, self.cuda = toolkit.toolchain, toolkit.version[0]
        self._unit = unit
        if unit.target.sm not in (supported := nvrtc.nvrtcGetSupportedArchs()[1]):
            raise RecipeError(
                f"targets: NVRTC {self.toolchain['nvrtc']} cannot compile for {unit.target}. "
                f"It knows {', '.join(f'sm_{sm}' for sm in supported)}."
            )
        mounted = [sandbox.mount(f"cuda{n}", folder) for n, folder in enumerate(toolkit.include)]
        self._source = program.wrapper(unit, sandbox)
        self._options = [
            *(f"-I{folder}" for folder in [*map(sandbox.path, unit.program.include), *mounted]),
            "--no-source-include",
            # NVRTC's own cache would start the driver, and kbundle has a cache already.
            "--no-cache",
            *(option for option in unit.program.options if not option.startswith(_NVCC_ONLY)),
        ]

    def assemble(self, entries: Sequence[str], only: Sequence[str] | None) -> Attempt:
        options = [f"--gpu-architecture={self._unit.target}"]
        if only:
            options.append(f"--ptxas-options=--entry={','.join(dict.fromkeys(only))}")
        return self._compile(self._source, entries, options)

    def translate(self, entries: Sequence[str]) -> Attempt:
        return self._compile(self._source, entries, [self._virtual])

    def diagnose(self, epilogue: str) -> str:
        options = [self._virtual, "--fdevice-syntax-only"]
        return self._compile(self._source + epilogue, [], options).log

    @property
    def _virtual(self) -> str:
        return f"--gpu-architecture={self._unit.target}".replace("=sm_", "=compute_")

    def _compile(self, source: str, entries: Sequence[str], options: list[str]) -> Attempt:
        handle = _call(nvrtc.nvrtcCreateProgram, source.encode(), program.NAME.encode(), 0, [], [])
        try:
            probes = {entry: f"&{signatures.probe(entry)}" for entry in entries}
            for expression in (*entries, *probes.values()):
                _call(nvrtc.nvrtcAddNameExpression, handle, expression.encode())
            words = [option.encode() for option in (*options, *self._options)]
            (status,) = nvrtc.nvrtcCompileProgram(handle, len(words), words)
            log = _text(_fetch(handle, "ProgramLog"))
            self._check(status, log)
            if status != _Result.NVRTC_SUCCESS or "--fdevice-syntax-only" in options:
                return Attempt(status == _Result.NVRTC_SUCCESS, log)

            def lowered(expression: str) -> str:
                return _text(_call(nvrtc.nvrtcGetLoweredName, handle, expression.encode()))

            return Attempt(
                succeeded=True,
                log=log,
                ptx=_text(_fetch(handle, "PTX")),
                cubin=_fetch(handle, "CUBIN"),
                symbols={entry: lowered(entry) for entry in entries},
                probes={entry: lowered(probe) for entry, probe in probes.items()},
            )
        finally:
            nvrtc.nvrtcDestroyProgram(handle)

    def _check(self, status: Any, log: str) -> None:
        if status == _Result.NVRTC_ERROR_INVALID_OPTION or "ptxas fatal   : Unknown option" in log:
            raise RecipeError(
                f"{self._unit.program.source}: NVRTC refuses one of `options`, or the target "
                f"{self._unit.target}: {log.strip()}. Remove or correct it."
            )
        if status not in (_Result.NVRTC_SUCCESS, _Result.NVRTC_ERROR_COMPILATION):
            raise CrashError(f"{status.name} {log.strip()}")
        if status and ("internal error" in log.lower() or "out of memory" in log.lower()):
            raise CrashError(log.strip())


def _call(function: Any, *args: Any) -> Any:
    status, *results = function(*args)
    if status != _Result.NVRTC_SUCCESS:
        raise CrashError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


def _fetch(handle: Any, what: str) -> bytes:
    buffer = bytearray(_call(getattr(nvrtc, f"nvrtcGet{what}Size"), handle))
    if buffer:
        _call(getattr(nvrtc, f"nvrtcGet{what}"), handle, buffer)
    return bytes(buffer)


def _text(data: bytes) -> str:
    return data.rstrip(b"\0").decode(errors="replace")
