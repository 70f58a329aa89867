"""Runs a job with NVRTC, and falls back to nvcc if NVRTC cannot compile the source at all.

One entry's error never causes that: `prune` recompiles a subset, and must get the same compiler.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from kbundle.compiler.cuda import toolkit, translation, wrapper
from kbundle.compiler.cuda.batch import Compiler, SourceError, compile_batch
from kbundle.compiler.cuda.nvcc import Nvcc
from kbundle.compiler.cuda.nvrtc import Nvrtc
from kbundle.compiler.cuda.patterns import match_pattern
from kbundle.compiler.jobs import Job, Outcome, Toolchain
from kbundle.compiler.sandbox import Sandbox
from kbundle.compiler.source_files import tidied
from kbundle.model.errors import CompileError, Error

_CONSTRUCTS = {
    r"kernel launch": "the `<<<>>>` launch",
    r"explicitly marked as a __host__": "the `__host__` function",
    r"<cub/cub\.cuh>": "the umbrella header cub/cub.cuh",
    r'open source file "(.*?)"': "the header {}",
    r'identifier "(cuda[A-Z]\w+)" is undefined': "the host API's {}",
    r'namespace "std" has no member "(\w+)"': "std::{}",
}


def run(job: Job, sandbox: Sandbox, *, with_nvcc: bool) -> Outcome:
    if job.translated:
        return _finish(job, job.translated, sandbox)
    compiler = Nvcc(job.unit, sandbox) if with_nvcc else Nvrtc(job.unit, sandbox)
    result = _attempt(compiler, job, sandbox)
    if isinstance(compiler, Nvrtc) and compiler.hoisted_too_much:
        result = _attempt(Nvrtc(job.unit, sandbox, hoist=False), job, sandbox)
    if isinstance(result, Outcome):
        return result
    if with_nvcc:
        return Outcome(compiler.toolchain, rejected=dict.fromkeys(job.entries, str(result)))
    return _fall_back(job, sandbox, compiler.toolchain, result)


def _finish(job: Job, made: Outcome, sandbox: Sandbox) -> Outcome:
    """Go on from a translation, with the compiler that made it."""
    assert made.translation
    if job.describe:
        return match_pattern(made.translation.ptx, job, made.toolchain)
    compiler = Nvcc(job.unit, sandbox) if "nvcc" in made.toolchain else Nvrtc(job.unit, sandbox)
    return translation.assemble(compiler, job, made.translation)


def _attempt(compiler: Compiler, job: Job, sandbox: Sandbox) -> Outcome | SourceError:
    source = tidied(job.unit.program.source)
    try:
        if job.translate:
            result = translation.translate(compiler, sandbox)
        elif job.describe:
            result = match_pattern(translation.whole_ptx(compiler), job, compiler.toolchain)
        else:
            result = compile_batch(compiler, job, sandbox)
    except SourceError as error:
        return error
    if source not in sandbox.reads and not result.rejected:
        raise CompileError(
            f"{source}: kbundle cannot see which headers the compiler reads, so it could never "
            "tell when to recompile. Use a host compiler that is dynamically linked, and a TMPDIR "
            "from which programs may run."
        )
    return result


def _fall_back(job: Job, sandbox: Sandbox, tried: Toolchain, error: SourceError) -> Outcome:
    def refuse(tools: Toolchain, message: str) -> Outcome:
        return Outcome({**tried, **tools}, rejected=dict.fromkeys(job.entries, message))

    if job.unit.program.compiler == "nvrtc" or all(map(wrapper.is_deliberate, error.errors)):
        return refuse({}, _advice(error.errors, 'set compiler = "auto" to use nvcc'))
    tools = toolkit.nvcc_tools(job.unit.program)
    if remedy := toolkit.missing_tool_remedy(tools):
        return refuse(tools, _advice(error.errors, remedy))
    # What NVRTC tried still counts, but shows nothing of whether nvcc can be watched.
    sandbox.reads.discard(tidied(job.unit.program.source))
    try:
        outcome = _attempt(Nvcc(job.unit, sandbox), job, sandbox)
    except Error as unusable:
        message = f"{error}\nnvcc cannot stand in for NVRTC. {unusable}"
        return replace(refuse(tools, message), cacheable=False)
    if isinstance(outcome, SourceError):
        return refuse(tools, str(outcome))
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
