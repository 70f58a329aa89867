"""The back end for PTX: the assembler of the CUDA C++ compiler, with no front end."""

import re

from kbundle.binaries.cubin import Cubin
from kbundle.compiler import cuda
from kbundle.compiler.backend import Backend
from kbundle.compiler.cuda import toolkit
from kbundle.compiler.cuda.batch import assemble_batch
from kbundle.compiler.cuda.identity import identified
from kbundle.compiler.cuda.ptx import Ptx
from kbundle.compiler.cuda.wrapper import PTX_NAME
from kbundle.compiler.jobs import Job, Outcome, Toolchain
from kbundle.compiler.ready.language import ReadyLanguage
from kbundle.compiler.ready.pieces import function_of, ptx_text, variables_of
from kbundle.compiler.sandbox import Sandbox
from kbundle.model.code import Module
from kbundle.model.recipe import Program
from kbundle.model.targets import Target

_FIXES = {
    r"Unsupported \.version": "Use a later NVRTC or nvcc, or make the PTX for an earlier CUDA.",
    "Unresolved extern": "Link that function into the PTX, or name a cubin that is linked.",
}


class ReadyPtx(ReadyLanguage, Backend):
    name = "ptx"
    title = "PTX"
    suffixes = (".ptx",)
    keys = ("signature", "options", "compiler")
    compilers = cuda.BACKEND.compilers

    def made_for(self, own: Target, listed: Target) -> Target | None:
        if not own.suffix:
            return listed if listed.sm >= own.sm else None
        if listed.sm not in own.capabilities:
            return None
        return Target(listed.sm, "a" if listed.suffix == "a" else own.suffix)

    def toolchain(self, program: Program) -> Toolchain:
        return cuda.BACKEND.toolchain(program)

    def version(self, tool: str) -> str:
        return cuda.BACKEND.version(tool)

    def run(self, job: Job, sandbox: Sandbox) -> Outcome:
        """Assemble the job's entries, which are the symbols of kernels."""
        # Imported late: this loads NVRTC's bindings, which reading a recipe must not.
        from kbundle.compiler.cuda.fallback import compiler_for

        source = job.unit.program.source
        text = ptx_text(sandbox.read(source) or b"")
        with toolkit.plain_environment():
            compiler = compiler_for(self.toolchain(job.unit.program), job.unit, sandbox)
            image, rejected = assemble_batch(compiler, text, {e: e for e in job.entries})
        path = sandbox.private(PTX_NAME)
        rejected = {e: _with_fix(log.replace(path, source)) for e, log in rejected.items()}
        if not image:
            return Outcome(compiler.toolchain, rejected=rejected)
        cubin, ptx = Cubin(image), Ptx(text)
        # The assembler keeps every kernel if the PTX was made for a debugger.
        functions = {
            symbol: identified(function_of(cubin, symbol), cubin, ptx, job.unit, compiler.toolchain)
            for symbol in cubin.kernels
        }
        module = Module(image, compiler.cuda, variables_of(cubin))
        return Outcome(compiler.toolchain, module, functions, rejected)


def _with_fix(log: str) -> str:
    return "\n".join([log, *(fix for cause, fix in _FIXES.items() if re.search(cause, log))])


BACKEND = ReadyPtx()
