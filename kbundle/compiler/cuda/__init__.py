"""The back end for CUDA C++."""

import re
from collections.abc import Iterable
from importlib import import_module

from kbundle.compiler.backend import Backend
from kbundle.compiler.cuda import includes, toolkit, wheels
from kbundle.compiler.jobs import Job, Outcome, Toolchain
from kbundle.compiler.sandbox import Sandbox
from kbundle.compiler.source_files import SourceFiles
from kbundle.model.errors import CompileError
from kbundle.model.recipe import Program
from kbundle.system.versions import ABSENT

_GET_NVRTC = "install kbundle with its `cu13` or `cu12` extra"


class Cuda(Backend):
    name = "cuda"
    title = "CUDA C++"
    suffixes = (".cu", ".cuh")
    keys = ("options", "defines", "compiler")
    compilers = ("nvrtc", "nvcc")
    tools = ("nvrtc", "nvcc")
    takes_patterns = True

    def key_refusal(self, key: str, owners: str) -> str:
        if key == "signature":
            return "the compiler supplies CUDA C++ types. Remove this key."
        return super().key_refusal(key, owners)

    def scan(self, program: Program, path: str, files: SourceFiles) -> Iterable[str]:
        return includes.likely_includes(program, path, files)

    def locate(self, path: str) -> str | None:
        if not path.startswith(toolkit.NVCC_ROOT):
            return wheels.locate(path)
        nvcc = toolkit.find_nvcc()
        return path.replace(toolkit.NVCC_ROOT, nvcc.prefix, 1) if nvcc else None

    def translates(self, program: Program) -> bool:
        # NVRTC would embed the text of another program's PTX in the cubin.
        return not any(re.search("line-?info|debug|^-G$|=-g$", o) for o in program.options)

    def toolchain(self, program: Program) -> Toolchain:
        if program.compiler != "nvcc" and (nvrtc := toolkit.find_nvrtc()):
            return nvrtc.toolchain
        if program.compiler == "nvrtc":
            raise CompileError(
                f"{program.source}: there is no NVRTC here.", f"To get it, {_GET_NVRTC}."
            )
        tools = toolkit.nvcc_tools(program)
        if tools["nvcc"] == ABSENT and program.compiler == "auto":
            raise CompileError(
                f"{program.source}: there is no CUDA compiler here.", f"{_GET_NVRTC.capitalize()}."
            )
        if remedy := toolkit.missing_tool_remedy(tools):
            raise CompileError(f"{program.source}: nvcc cannot run here.", f"To use it, {remedy}.")
        return tools

    def version(self, tool: str) -> str:
        if tool == "nvcc" or tool.startswith(toolkit.HOST):
            found = toolkit.find_nvcc() if tool == "nvcc" else toolkit.find_host(tool)
            return found.version if found else ABSENT
        nvrtc = toolkit.find_nvrtc()
        return nvrtc.toolchain.get(tool, ABSENT) if nvrtc else ABSENT

    def warm_up(self) -> None:
        import_module("kbundle.compiler.cuda.fallback")

    def run(self, job: Job, sandbox: Sandbox) -> Outcome:
        # Imported late: this loads NVRTC's bindings, which reading a recipe must not.
        from kbundle.compiler.cuda import fallback

        with toolkit.plain_environment():
            return fallback.run(job, sandbox, self.toolchain(job.unit.program))


BACKEND = Cuda()
