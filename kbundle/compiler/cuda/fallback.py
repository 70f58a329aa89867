"""Runs a job with NVRTC, and falls back to nvcc if NVRTC cannot compile the source at all.

One entry's error never causes that: `prune` recompiles a subset, and must get the same compiler.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from kbundle.compiler.cuda import toolkit, wrapper
from kbundle.compiler.cuda.batch import Compiler, SourceError, compile_batch, rejected_outcome
from kbundle.compiler.cuda.nvcc import Nvcc
from kbundle.compiler.cuda.nvrtc import Nvrtc
from kbundle.compiler.cuda.patterns import match_pattern
from kbundle.compiler.jobs import Job, Outcome, Toolchain
from kbundle.compiler.sandbox import Sandbox
from kbundle.model.errors import Error

_CONSTRUCTS = {
    r"kernel launch": "the `<<<>>>` launch",
    r"explicitly marked as a __host__": "the `__host__` function",
    r"<cub/cub\.cuh>": "the umbrella header cub/cub.cuh",
    r'open source file "(.*?)"': "the header {}",
    r'identifier "(cuda[A-Z]\w+)" is undefined': "the host API's {}",
    r'namespace "std" has no member "(\w+)"': "std::{}",
}


def run(job: Job, sandbox: Sandbox, *, with_nvcc: bool) -> Outcome:
    compiler = Nvcc(job.unit, sandbox) if with_nvcc else Nvrtc(job.unit, sandbox)
    try:
        return _work(compiler, job)
    except SourceError as error:
        if with_nvcc:
            return rejected_outcome(compiler.toolchain, dict.fromkeys(job.entries, str(error)))
        return _fall_back(job, sandbox, compiler.toolchain, error)


def _work(compiler: Compiler, job: Job) -> Outcome:
    return match_pattern(compiler, job) if job.describe else compile_batch(compiler, job)


def _fall_back(job: Job, sandbox: Sandbox, tried: Toolchain, error: SourceError) -> Outcome:
    def refuse(tools: Toolchain, message: str) -> Outcome:
        return rejected_outcome({**tried, **tools}, dict.fromkeys(job.entries, message))

    if job.unit.program.compiler == "nvrtc" or all(map(wrapper.is_deliberate, error.errors)):
        return refuse({}, _advice(error.errors, 'set compiler = "auto" to use nvcc'))
    tools = toolkit.nvcc_tools(job.unit.program)
    if remedy := toolkit.missing_tool_remedy(tools):
        return refuse(tools, _advice(error.errors, remedy))
    try:
        outcome = _work(Nvcc(job.unit, sandbox), job)
    except SourceError as second:
        return refuse(tools, str(second))
    except Error as unusable:
        message = f"{error}\nnvcc cannot stand in for NVRTC. {unusable}"
        return replace(refuse(tools, message), cacheable=False)
    return replace(outcome, note=sandbox.shorten_paths(_note(error.errors)))


def _nvcc_only_construct(errors: Sequence[str]) -> str | None:
    """The first construct among the errors that needs nvcc, with its place."""
    for error in errors:
        for pattern, words in _CONSTRUCTS.items():
            if match := re.search(pattern, wrapper.headline(error)):
                where = wrapper.place(error)
                suffix = "" if "/.kbundle/cuda" in where else f" at {where}"
                return words.format(*match.groups()) + suffix
    return None


def _note(errors: Sequence[str]) -> str:
    first = f"{wrapper.place(errors[0])}: {wrapper.headline(errors[0]).rstrip(':')}"
    return f"compiled with nvcc, since NVRTC cannot take {_nvcc_only_construct(errors) or first}."


def _advice(errors: Sequence[str], remedy: str) -> str:
    """The errors, followed by the fix if a limit of NVRTC caused them."""
    lines = [wrapper.summary(errors)]
    if found := _nvcc_only_construct(errors):
        if found.startswith("the header"):
            remedy = f"If it is yours, add its folder to `include`. Otherwise {remedy}"
        if "cub/cub.cuh" in found:
            other = "include only what the kernels use, such as cub/block/block_reduce.cuh"
        else:
            other = "put the host code under #ifndef __CUDACC_RTC__"
        lines.append(f"NVRTC cannot take {found}. {remedy[0].upper()}{remedy[1:]}, or {other}.")
    return "\n".join(lines)
