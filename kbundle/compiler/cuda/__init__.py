"""The back end for CUDA C++."""

from kbundle.compiler.backends import ABSENT
from kbundle.compiler.cuda import toolkit
from kbundle.compiler.jobs import Job, Outcome, Toolchain
from kbundle.compiler.sandbox import Sandbox
from kbundle.model.errors import CompileError
from kbundle.model.recipe import Program


def toolchain(program: Program) -> Toolchain:
    if (found := toolkit.find_nvrtc()) is None:
        raise CompileError(
            f"{program.source}: there is no CUDA compiler here. "
            "Install kbundle with its `cu13` or `cu12` extra."
        )
    return found.toolchain


def version(tool: str) -> str:
    found = toolkit.find_nvrtc()
    return found.toolchain.get(tool, ABSENT) if found else ABSENT


def run(job: Job, sandbox: Sandbox) -> Outcome:
    from kbundle.compiler.cuda.batch import compile_batch
    from kbundle.compiler.cuda.nvrtc import Nvrtc

    toolchain(job.unit.program)
    return compile_batch(Nvrtc(job.unit, sandbox), job)
