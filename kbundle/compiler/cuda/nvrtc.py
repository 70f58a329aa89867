"""Compiles with NVRTC, through cuda.bindings. Many entries share one parse of the headers."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from kbundle.compiler.cuda import (
    directives,
    libraries,
    nvrtc_lookups,
    precompiled,
    signatures,
    wheels,
    wrapper,
)
from kbundle.compiler.cuda.batch import BAD_PTXAS_OPTION, CompileAttempt
from kbundle.compiler.cuda.branch_risks import BranchRisk
from kbundle.compiler.cuda.library_stand_ins import StandIns, find
from kbundle.compiler.cuda.nvrtc_source import NvrtcSource
from kbundle.compiler.cuda.toolkit import STAND_INS, find_nvrtc
from kbundle.compiler.jobs import CrashError, Unit
from kbundle.compiler.sandbox import Sandbox
from kbundle.compiler.source_files import tidied
from kbundle.model.errors import RecipeError

_NVCC_ONLY = (
    "--expt-relaxed-constexpr",
    "--extended-lambda",
    "--Xcudafe",
    "--Werror",
    "--compiler-bindir",
    # The user never sees NVRTC's warnings, and `branch_risks` needs them.
    "--disable-warnings",
)
_IMPLICIT = {
    r'identifier "(u?int\w+_t|u_?(short|int|long)|u_char|ssize_t|offsetof|INFINITY|NAN|HUGE_VALF?'
    r'|M_[A-Z0-9_]+|CHAR_BIT|[SU]?(CHAR|SHRT|INT|L?LONG)_M(IN|AX))" is undefined'
    r'|namespace "std" has no member': "cuda_runtime.h",
    r'instance of overloaded function "(a?(sin|cos|tan)h?|atan2|sqrt|cbrt|pow|hypot|exp\w*|log\w*'
    r'|f(abs|ma|max|min|mod)|floor|ceil|round|trunc|erfc?|is(nan|inf|finite))" matches': "math.h",
    r'"std" has no member "(min|max|swap|pair|make_pair)"': "algorithm",
    r'"std" has no member "numeric_limits"': "limits",
    r'"std" has no member "(is_|enable_if|conditional|remove_|decay|integral_c)': "type_traits",
}
"""Maps NVRTC's error for a name that nvcc declares implicitly to the header that declares it.

A header is added only after that error, since a source may declare the name itself.
"""
_UNDEFINED = re.compile(r'error[^:]*: identifier "(\w+)" is undefined')
_UNANNOTATED = "--device-as-default-execution-space"
"""The option that treats unannotated functions as device code.

It is added only after an error asks for it, since it makes CUB leave 50% more unused variables in a
cubin. A macro sweep with a precompiled header always has it, or each candidate would need two such
headers.
"""
_SYNTAX_ONLY = "--fdevice-syntax-only"
_WARN_OF_UNDEFINED = "--diag-warn=193"
_Result = nvrtc.nvrtcResult


class Nvrtc:
    def __init__(
        self, unit: Unit, sandbox: Sandbox, stand_ins: StandIns | None = None, *, hoist: bool = True
    ) -> None:
        toolkit = find_nvrtc()
        assert toolkit is not None
        self.toolchain, self.cuda = toolkit.toolchain, toolkit.version[0]
        self._unit, self._sandbox, self._library = unit, sandbox, toolkit.library
        if unit.target.sm not in (supported := nvrtc.nvrtcGetSupportedArchs()[1]):
            raise RecipeError(
                f"targets: NVRTC {self.toolchain['nvrtc']} cannot compile for {unit.target}. "
                f"It supports {', '.join(f'sm_{sm}' for sm in supported)}.",
                "Remove that target, or install a release of NVRTC that supports it.",
            )
        mounted = [sandbox.mount(f"cuda{n}", folder) for n, folder in enumerate(toolkit.include)]
        self._mounted = [*mounted, wheels.mount(sandbox, self.cuda)]
        self._source = source = NvrtcSource(unit, sandbox, self._mounted, stand_ins or StandIns())
        wheels.note(sandbox, self.cuda, source.reduced)
        self._toolkit = (STAND_INS, *toolkit.include)
        hoisted = precompiled.hoistable(unit, sandbox.read, self._toolkit) if hoist else []
        # A precompiled stand-in would leave no mark in the logs of later compiles.
        hoisted = [*takewhile(lambda name: name not in source.reduced, hoisted)]
        self._opening = source.opening
        if hoisted:
            self._opening += _includes(hoisted) + "#pragma nv_hdrstop\n"
        self._precompiled: precompiled.PrecompiledHeader | None = None
        if hoisted:
            self._precompiled = precompiled.PrecompiledHeader(
                sandbox, lambda: self.hoisted_too_much
            )
        self._implicit: list[str] = []
        self._log = ""
        self._options = [
            *(f"-I{folder}" for folder in source.folders),
            *([_UNANNOTATED] if hoisted else []),
            "--device-int128",
            # Otherwise internal names may hold the time and the process id.
            "--frandom-seed=1",
            # NVRTC's own cache would start the driver, and kbundle has a cache already.
            "--no-cache",
            *_nvrtc_options(unit.program.options),
            *([_WARN_OF_UNDEFINED] if source.reports else []),
        ]

    @property
    def hoisted_too_much(self) -> bool:
        """Whether a toolkit header, hoisted above the macros, may have read a user's file."""
        if not self._precompiled:
            return False
        return precompiled.replaces_toolkit_header(self._unit, self._sandbox, self._toolkit)

    def compile(self, entries: Sequence[str], only: Sequence[str] | None) -> CompileAttempt:
        # What ships never depends on which headers a worker happened to have precompiled.
        return self._compile(
            "", entries, self._cubin_options(only), None if only else self._precompiled
        )

    def translate(self, entries: Sequence[str]) -> CompileAttempt:
        return self._compile("", entries, [self._ptx_option])

    def resolve(self, entries: Sequence[str]) -> CompileAttempt:
        return self._compile("", entries, [self._ptx_option, _SYNTAX_ONLY])

    def assemble(self, ptx: str, symbols: Sequence[str]) -> CompileAttempt:
        """Assemble PTX by passing it to ptxas beside an empty program, since NVRTC takes no PTX."""
        Path(path := self._sandbox.private(wrapper.PTX_NAME)).write_bytes(os.fsencode(ptx))
        options = [*self._cubin_options(symbols), *self._options, f"--ptxas-options={path}"]
        return self._run("", [], options, None)

    def diagnose(self, epilogue: str) -> str:
        return self._compile(epilogue, [], [self._ptx_option, _SYNTAX_ONLY]).log

    def branch_risks(self) -> list[BranchRisk]:
        return self._source.branch_risks(self._log)

    def installed(self, headers: Iterable[str]) -> frozenset[str]:
        return frozenset(name for name in headers if find(name, self._mounted))

    def _cubin_options(self, only: Sequence[str] | None) -> list[str]:
        options = [f"--gpu-architecture={self._unit.target}"]
        if only:
            options.append(f"--ptxas-options=--entry={','.join(dict.fromkeys(only))}")
        return options

    @property
    def _ptx_option(self) -> str:
        return f"--gpu-architecture={self._unit.target}".replace("=sm_", "=compute_")

    def _compile(
        self,
        epilogue: str,
        entries: Sequence[str],
        options: list[str],
        header: precompiled.PrecompiledHeader | None = None,
    ) -> CompileAttempt:
        def attempt(implicit: list[str]) -> CompileAttempt:
            source = self._opening + self._source.closing(implicit, epilogue)
            result = self._run(source, entries, [*options, *self._options], header)
            if _UNANNOTATED in self._options or "-default-device" not in result.log:
                return result
            self._options.append(_UNANNOTATED)
            return attempt(implicit)

        self._source.show()
        result = attempt(self._implicit)
        while missed := [
            name for name in _missing_headers(result.log) if name not in self._implicit
        ]:
            retried = attempt(self._implicit + missed)
            if "invalid redeclaration" in retried.log and "invalid redeclaration" not in result.log:
                break
            result = retried
            self._implicit += missed
        while self._source.macros.supply(_UNDEFINED.findall(result.log)):
            result = attempt(self._implicit)
        return result

    def _run(
        self,
        source: str,
        entries: Sequence[str],
        options: list[str],
        header: precompiled.PrecompiledHeader | None,
    ) -> CompileAttempt:
        def spelled(expression: str) -> bytes:
            return self._source.macros.rename(expression).encode()

        if header:
            options = [*options, *header.options([self._opening, *options])]
        handle = _call(
            nvrtc.nvrtcCreateProgram, os.fsencode(source), wrapper.NAME.encode(), 0, [], []
        )
        try:
            probes = {entry: f"&{signatures.probe(entry)}" for entry in entries}
            for expression in (*entries, *probes.values()):
                _call(nvrtc.nvrtcAddNameExpression, handle, spelled(expression))
            words = [os.fsencode(option) for option in options]
            with nvrtc_lookups.watching(self._library) as tried:
                (status,) = nvrtc.nvrtcCompileProgram(handle, len(words), words)
            self._note(tried)
            if header:
                header.finish(handle)
            self._log = _text(_fetch(handle, "ProgramLog"))
            log = directives.as_written(self._log)
            self._check(status, log)
            if status != _Result.NVRTC_SUCCESS:
                return CompileAttempt(False, log)

            def lowered(expression: str) -> str:
                return _text(_call(nvrtc.nvrtcGetLoweredName, handle, spelled(expression)))

            return CompileAttempt(
                succeeded=True,
                log=log,
                ptx=_text(_fetch(handle, "PTX")),
                cubin=_fetch(handle, "CUBIN"),
                symbols={entry: lowered(entry) for entry in entries},
                probes={entry: lowered(probe) for entry, probe in probes.items()},
            )
        finally:
            nvrtc.nvrtcDestroyProgram(handle)

    def _note(self, tried: set[str]) -> None:
        self._sandbox.note(tried)
        *own_folders, wheels_folder = self._mounted
        names = [name for folder in own_folders for name in self._sandbox.tried_in(folder)]
        # A library's wheel may share the toolkit's folder, and not its version.
        names = [*filter(libraries.owner, names), *self._sandbox.tried_in(wheels_folder)]
        wheels.note(self._sandbox, self.cuda, names)
        own = ("/proc/", "/dev/", "/sys/", os.path.realpath(self._sandbox.scratch))
        for path in map(tidied, tried):
            if path.startswith("/") and not path.startswith((*own, str(self._sandbox.scratch))):
                self._sandbox.note_absolute(path)

    def _check(self, status: Any, log: str) -> None:
        own = wrapper.tool_lines(log)
        if status == _Result.NVRTC_ERROR_INVALID_OPTION or BAD_PTXAS_OPTION.search(own):
            raise RecipeError(
                f"{self._unit.program.source}: NVRTC refuses one of `options`, or the target "
                f"{self._unit.target}: {own.strip()}.",
                "Remove or correct that option or target.",
            )
        if status not in (_Result.NVRTC_SUCCESS, _Result.NVRTC_ERROR_COMPILATION):
            raise CrashError(f"{status.name} {log.strip()}")
        if status and re.search("(?i)internal (compiler )?error|out of memory", own):
            raise CrashError(log.strip())


def _nvrtc_options(options: Sequence[str]) -> Iterator[str]:
    for option in options:
        name, _, value = option.partition("=")
        if name == "--ptxas-options":
            # nvcc splits at commas, and NVRTC does not.
            yield from (f"{name}={part}" for part in re.split(r"[, ]+(?=-)", value))
        elif not option.startswith(_NVCC_ONLY):
            yield option


def _includes(headers: Sequence[str]) -> str:
    return "".join(f"#include <{name}>\n" for name in headers)


def _missing_headers(log: str) -> list[str]:
    headlines = "\n".join(map(wrapper.headline, wrapper.errors(log)))
    return [name for pattern, name in _IMPLICIT.items() if re.search(pattern, headlines)]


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
