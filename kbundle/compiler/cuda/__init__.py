"""The back end for CUDA C++."""

from kbundle.compiler.backends import ABSENT
from kbundle.compiler.cuda import toolkit
from kbundle.compiler.jobs import Job, Outcome, Toolchain
from kbundle.compiler.sandbox import Sandbox
from kbundle.model.errors import CompileError
from kbundle.model.recipe import Program

_GET_NVRTC = "install kbundle with its `cu13` or `cu12` extra"


def toolchain(program: Program) -> Toolchain:
    if program.compiler != "nvcc" and (nvrtc := toolkit.find_nvrtc()):
        return nvrtc.toolchain
    if program.compiler == "nvrtc":
        raise CompileError(f"{program.source}: there is no NVRTC here. To get it, {_GET_NVRTC}.")
    tools = toolkit.nvcc_tools(program)
    if tools["nvcc"] == ABSENT and program.compiler == "auto":
        raise CompileError(
            f"{program.source}: there is no CUDA compiler here. {_GET_NVRTC.capitalize()}."
        )
    if remedy := toolkit.lacking(tools):
        raise CompileError(f"{program.source}: nvcc cannot run here. To use it, {remedy}.")
    return tools


def version(tool: str) -> str:
    if tool == "nvcc" or tool.startswith(toolkit.HOST):
        found = toolkit.find_nvcc() if tool == "nvcc" else toolkit.find_host(tool)
        return found.version if found else ABSENT
    nvrtc = toolkit.find_nvrtc()
    return nvrtc.toolchain.get(tool, ABSENT) if nvrtc else ABSENT


def run(job: Job, sandbox: Sandbox) -> Outcome:
    # The main process imports this package on every build, and needs no compiler for that.
    from kbundle.compiler.cuda import choice

    return choice.run(job, sandbox, with_nvcc="nvcc" in toolchain(job.unit.program))
