"""Compiles with nvcc the sources that need host headers or hold host code.

Only the device code is compiled. nvcc runs twice: first to PTX, and then to assemble it. In
between, kbundle reads each entry's symbol from the PTX, and removes the toolkit's folder from it.
"""

import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kbundle.compiler.cuda import (
    directives,
    library_stand_ins,
    nvcc_lookups,
    signatures,
    toolkit,
    user_files,
    wheels,
    wrapper,
)
from kbundle.compiler.cuda.batch import BAD_PTXAS_OPTION, CompileAttempt
from kbundle.compiler.cuda.branch_risks import BranchRisk
from kbundle.compiler.cuda.library_stand_ins import StandIns
from kbundle.compiler.cuda.ptx import kernel_symbols
from kbundle.compiler.jobs import CrashError, Unit
from kbundle.compiler.sandbox import HERE, Sandbox
from kbundle.model.encoding import digest
from kbundle.model.errors import CompileError, RecipeError
from kbundle.system.processes import describe_exit
from kbundle.system.versions import release

_NVRTC_ONLY = ("--device-int128", "--device-float128", "--minimal", "--compiler-bindir")
_FOUND = "__kbundle_found"
_TABLE = re.compile(
    r"^[.\w ]+ __kbundle_entry_(\d+)\[2\] = \{(?:generic\()?([\w$]+)\)?, generic\(([\w$]+)\)\};\n",
    re.MULTILINE,
)
_OUTSIDE_FILE = re.compile(rf'^(\s*\.file\s+\d+ ")(?!{HERE})/[^"]*/include/', re.MULTILINE)
_CODE_ERROR = re.compile(r"^ptxas.* (?:error|fatal) +:|\bError\b|\berror: ", re.MULTILINE)
_CRASH = re.compile(
    r"(?i)died due to signal|\bkilled\b|terminated signal|segmentation fault|core dumped"
    r"|internal (?:compiler )?error|out of memory|memory allocation|no space left"
    r"|failed to preprocess host compiler"
)


class Nvcc:
    def __init__(self, unit: Unit, sandbox: Sandbox, stand_ins: StandIns | None = None) -> None:
        host_tool = toolkit.host_tool(unit.program)
        nvcc, host = toolkit.find_nvcc(), toolkit.find_host(host_tool)
        assert nvcc is not None
        assert host is not None
        self.toolchain = {"nvcc": nvcc.version, host_tool: host.version}
        self.cuda = release(nvcc.version)[0]
        self._unit, self._sandbox, self._nvcc, self._host = unit, sandbox, nvcc, host
        self._source = wrapper.opening(unit, sandbox) + wrapper.closing(unit, sandbox)
        self._translated: dict[tuple[str, ...], CompileAttempt] = {}
        self._wheels = wheels.mount(sandbox, self.cuda)
        self._log, self._reports = "", bool(stand_ins)
        left_out: tuple[str, ...] = _NVRTC_ONLY
        reporting = []
        if stand_ins:
            self._source = directives.reporting(self._source)
            left_out += ("--disable-warnings", "--Werror")
            folder = sandbox.mount_texts("unused", stand_ins.texts())
            reporting = [f"-I{folder}", "--compiler-options=-Wundef"]
        self._command = [
            nvcc.path,
            f"--compiler-bindir={host.path}",
            f"--gpu-architecture={unit.target}",
            "-Wno-deprecated-gpu-targets",
            # NVRTC always allows this, and a source must still compile after falling back.
            "--expt-relaxed-constexpr",
            *(f"-I{self._include(folder)}" for folder in unit.program.include),
            *reporting,
            f"--compiler-options=-idirafter,{self._wheels}",
            *(
                option.replace("--Xcudafe", "-Xcudafe", 1)
                for option in unit.program.options
                if not option.startswith(left_out)
            ),
        ]

    def compile(self, entries: Sequence[str], only: Sequence[str] | None) -> CompileAttempt:
        """Compile to a cubin. `only` is not needed, since no other kernel is ever assembled."""
        if not (attempt := self.translate(entries)).succeeded:
            return attempt
        kernels = sorted(set(attempt.symbols.values()) & set(kernel_symbols(attempt.ptx)))
        done = self.assemble(attempt.ptx, kernels)
        return replace(attempt, succeeded=done.succeeded, log=done.log, cubin=done.cubin)

    def assemble(self, ptx: str, symbols: Sequence[str]) -> CompileAttempt:
        options = ["-cubin"]
        if symbols:
            listed = self._write("entries", f"--entry={','.join(symbols)}\n")
            options.append(f"--ptxas-options=--options-file={listed}")
        cubin, log = self._run(self._write(wrapper.PTX_NAME, ptx), options)
        return CompileAttempt(cubin is not None, log, cubin=cubin or b"")

    def resolve(self, entries: Sequence[str]) -> CompileAttempt:
        return self.translate(entries)

    def translate(self, entries: Sequence[str]) -> CompileAttempt:
        if (key := tuple(entries)) not in self._translated:
            self._translated[key] = self._translate(entries)
        return self._translated[key]

    def diagnose(self, epilogue: str) -> str:
        return self._to_ptx(epilogue)[1]

    def branch_risks(self) -> list[BranchRisk]:
        return library_stand_ins.branch_risks(self._log, self._sandbox)

    def finds(self, headers: Sequence[str]) -> bool:
        """Whether nvcc finds any of these headers."""
        tests = "".join(f"#if __has_include(<{name}>)\n{_FOUND}\n#endif\n" for name in headers)
        output, _ = self._run(self._write(wrapper.NAME, tests), ["-E"])
        return output is None or _FOUND.encode() in output

    def _translate(self, entries: Sequence[str]) -> CompileAttempt:
        table = "".join(
            f'{wrapper.line_of(index)}\nextern "C" {{ __device__ void* __kbundle_entry_{index}[] = '
            f"{{(void*)({entry}), &{signatures.probe(entry)}}}; }}\n"
            for index, entry in enumerate(entries)
        )
        output, log = self._to_ptx(table)
        if output is None:
            return CompileAttempt(False, log)
        ptx = _OUTSIDE_FILE.sub(r"\1include/", os.fsdecode(output))
        rows = {entries[int(index)]: names for index, *names in _TABLE.findall(ptx)}
        symbols = {entry: rows[entry][0] if entry in rows else "" for entry in entries}
        probes = {entry: names[1] for entry, names in rows.items()}
        return CompileAttempt(True, log, _TABLE.sub("", ptx), symbols=symbols, probes=probes)

    def _to_ptx(self, epilogue: str) -> tuple[bytes | None, str]:
        # nvcc hashes its input's real path into internal names, and this one is the same anywhere.
        generated = self._write(wrapper.NAME, self._source + epilogue)
        own = user_files.texts(self._sandbox) if self._reports else {}
        user_files.show(self._sandbox, {path: directives.reporting(own[path]) for path in own})
        output, log = self._run(os.devnull, ["-ptx", "--x=cu", f"--pre-include={generated}"])
        self._log = log
        for path in sorted(self._sandbox.reads) if self._reports else ():
            if path.startswith("/"):
                self._sandbox.note_absolute(path)
        return output, directives.as_written(log)

    def _include(self, folder: str) -> str:
        # nvcc splits a path at commas, and hands it to a shell.
        if re.search(r"""[,$`"'\\]""", path := self._sandbox.path(folder)):
            return self._sandbox.rename(f"include-{digest(folder)[:8]}", folder)
        return path

    def _write(self, name: str, text: str) -> str:
        Path(path := self._sandbox.private(name)).write_bytes(os.fsencode(text))
        return path

    def _run(self, source: str, options: list[str]) -> tuple[bytes | None, str]:
        """Run nvcc, and return its output and log. The output is None if the code has an error."""
        (output := Path(self._sandbox.private("output"))).unlink(missing_ok=True)
        with nvcc_lookups.watching(self._sandbox, self._nvcc, self._host) as preload:
            done = subprocess.run(
                [*self._command, *options, source, "-o", str(output)],
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={**os.environ, "LD_PRELOAD": preload},
            )
        wheels.note(self._sandbox, self.cuda, self._sandbox.tried_in(self._wheels))
        log = done.stdout.decode(errors="replace")
        if done.returncode == 0 and output.exists():
            return output.read_bytes(), log
        own, where = wrapper.tool_lines(log).strip(), self._unit.program.source
        # A shell reports a tool that a signal ended as 128 plus the signal. ptxas fails with 255.
        if done.returncode < 0 or 128 < done.returncode < 255 or _CRASH.search(own):
            raise CrashError(f"nvcc {describe_exit(done.returncode)}: {own[-300:]}")
        if "host_config.h" in own:
            raise CompileError(
                f"{where}: nvcc {self.toolchain['nvcc']} does not support this host compiler.",
                "Name an older host compiler with -ccbin in `options`.",
            )
        if own.startswith("nvcc fatal") or BAD_PTXAS_OPTION.search(own):
            raise RecipeError(
                f"{where}: nvcc {self.toolchain['nvcc']} refuses one of `options`, or the target "
                f"{self._unit.target}: {own.rstrip('.')}.",
                "Remove or correct that option or target.",
            )
        if not wrapper.errors(log) and not _CODE_ERROR.search(own):
            raise CrashError(f"nvcc {describe_exit(done.returncode)}: {own[-300:]}")
        return None, log
