"""Runs a job with NVRTC, and falls back to nvcc if NVRTC cannot compile the source at all.

An error in one entry never causes a fallback, since `prune` recompiles a subset of the entries and
must get the same compiler.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from kbundle.compiler.cuda import libraries, toolkit, translation, wrapper
from kbundle.compiler.cuda.batch import Compiler, SourceError, compile_batch
from kbundle.compiler.cuda.branch_risks import BranchRisk
from kbundle.compiler.cuda.library_stand_ins import StandIns
from kbundle.compiler.cuda.nvcc import Nvcc
from kbundle.compiler.cuda.nvrtc import Nvrtc
from kbundle.compiler.cuda.patterns import match_pattern
from kbundle.compiler.jobs import Job, Outcome, Toolchain, Unit
from kbundle.compiler.sandbox import Sandbox
from kbundle.compiler.source_files import tidied
from kbundle.model.errors import CompileError, Error
from kbundle.model.warning import warning
from kbundle.system.versions import ABSENT, release

_CONSTRUCTS = {
    r"kernel launch": "the `<<<>>>` launch",
    r"explicitly marked as a __host__": "the `__host__` function",
    r"#error directive: pop_macro": "`#pragma pop_macro`",
    r"<cub/cub\.cuh>": "the umbrella header cub/cub.cuh",
    r'open source file "(.*?)"': "the header {}",
    r'identifier "(cuda[A-Z]\w+)" is undefined': "the host API's {}",
    r'namespace "std" has no member "(\w+)"': "std::{}",
}


def compiler_for(toolchain: Toolchain, unit: Unit, sandbox: Sandbox) -> Compiler:
    return Nvcc(unit, sandbox) if "nvcc" in toolchain else Nvrtc(unit, sandbox)


def run(job: Job, sandbox: Sandbox, first: Toolchain) -> Outcome:
    if job.translated:
        return _finish(job, job.translated, sandbox)
    with_nvcc = "nvcc" in first
    result, risks = _with_or_without_libraries(job, sandbox, with_nvcc=with_nvcc)
    if isinstance(result, SourceError):
        if with_nvcc:
            return Outcome(first, rejected=dict.fromkeys(job.entries, _report(result, first)))
        return _fall_back(job, sandbox, first, result)
    if risks and not with_nvcc and _may_use_nvcc(job):
        return _retry_with_nvcc(job, sandbox, result, risks)
    return _with_note(result, risks)


def _may_use_nvcc(job: Job) -> bool:
    program = job.unit.program
    return program.compiler == "auto" and ABSENT not in toolkit.nvcc_tools(program).values()


def _retry_with_nvcc(
    job: Job, sandbox: Sandbox, outcome: Outcome, risks: list[BranchRisk]
) -> Outcome:
    """Recompile with nvcc a source that NVRTC has compiled, if that would remove a risk."""
    try:
        nvcc = Nvcc(job.unit, sandbox)
        better = [risk for risk in risks if not risk.headers or nvcc.finds(risk.headers)]
        if not better:
            return _with_note(outcome, [risk for risk in risks if risk.always_reported])
        sandbox.reads.discard(tidied(job.unit.program.source))
        result, left = _with_or_without_libraries(job, sandbox, with_nvcc=True)
    except Error:
        return replace(_with_note(outcome, risks), cacheable=False)
    if isinstance(result, SourceError):
        message = _report(result, nvcc.toolchain)
        tools = {**outcome.toolchain, **nvcc.toolchain}
        return Outcome(tools, rejected=dict.fromkeys(job.entries, message))
    return _with_note(result, left, f"compiled with nvcc, since under NVRTC {better[0].cause}.")


def _with_note(outcome: Outcome, risks: Sequence[BranchRisk], *notes: str) -> Outcome:
    note = " ".join([*notes, *(risk.text for risk in risks)])
    return replace(outcome, note=warning("uncertain-branch", note) if risks else note)


def _with_or_without_libraries(
    job: Job, sandbox: Sandbox, *, with_nvcc: bool
) -> tuple[Outcome | SourceError, list[BranchRisk]]:
    """Compile the source, and if that fails, retry with stand-ins for host libraries' headers.

    Kernel files often include such a header and never use it.
    """

    def attempt(stand_ins: StandIns) -> tuple[Outcome | SourceError, Compiler]:
        if with_nvcc:
            return _attempt(nvcc := Nvcc(job.unit, sandbox, stand_ins), job, sandbox), nvcc
        result = _attempt(nvrtc := Nvrtc(job.unit, sandbox, stand_ins), job, sandbox)
        if nvrtc.hoisted_too_much:
            nvrtc = Nvrtc(job.unit, sandbox, stand_ins, hoist=False)
            result = _attempt(nvrtc, job, sandbox)
        return result, nvrtc

    result, compiler = attempt(stand_ins := StandIns())
    needed = [*result.errors] if isinstance(result, SourceError) else []
    while isinstance(result, SourceError):
        # An absent header gets a stand-in only after it has failed a compile, so that
        # `__has_include` does not find the others.
        absent = stand_ins.absent | (libraries.HOST.keys() & libraries.missing(result.errors))
        tried = libraries.host_headers(sandbox.tried)
        reduced = compiler.installed(tried) if isinstance(compiler, Nvrtc) else frozenset()
        if StandIns(absent, reduced) == stand_ins:
            break
        result, compiler = attempt(stand_ins := StandIns(absent, reduced))
        if isinstance(result, SourceError) and {*libraries.missing(result.errors)} & {
            *libraries.HOST
        }:
            needed += result.errors
    risks = compiler.branch_risks()
    if not stand_ins:
        return result, risks
    if asked := [risk for risk in risks if libraries.is_named(stand_ins.absent, risk.names)]:
        return SourceError([*needed, f"{asked[0].cause}."]), []
    if isinstance(result, Outcome):
        return result, risks
    if libraries.is_used(stand_ins.absent | stand_ins.reduced, result.errors):
        return SourceError(needed), []
    return SourceError([*result.errors, *(risk.text for risk in risks)]), []


def _finish(job: Job, made: Outcome, sandbox: Sandbox) -> Outcome:
    """Finish a job from its translation, with the compiler that made the translation."""
    assert made.translation
    if job.describe:
        return match_pattern(made.translation.ptx, job, made.toolchain)
    compiler = compiler_for(made.toolchain, job.unit, sandbox)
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
            "tell when to recompile.",
            "Use a host compiler that is dynamically linked, and a TMPDIR from which programs "
            "may run.",
        )
    return result


def _fall_back(job: Job, sandbox: Sandbox, tried: Toolchain, error: SourceError) -> Outcome:
    def refuse(tools: Toolchain, message: str) -> Outcome:
        return Outcome({**tried, **tools}, rejected=dict.fromkeys(job.entries, message))

    if job.unit.program.compiler == "nvrtc" or all(map(wrapper.is_deliberate, error.errors)):
        return refuse({}, _advice(error, tried, 'set compiler = "auto" to use nvcc'))
    tools = toolkit.nvcc_tools(job.unit.program)
    if remedy := toolkit.missing_tool_remedy(tools):
        return refuse(tools, _advice(error, tried, remedy))
    # NVRTC's reads still count. The source is forgotten so that `_attempt` can tell whether
    # nvcc's reads are being seen.
    sandbox.reads.discard(tidied(job.unit.program.source))
    try:
        outcome, risks = _with_or_without_libraries(job, sandbox, with_nvcc=True)
    except Error as unusable:
        message = f"{error}\nnvcc cannot stand in for NVRTC. {unusable}"
        return replace(refuse(tools, message), cacheable=False)
    if isinstance(outcome, SourceError):
        return refuse(tools, _report(outcome, tools))
    return _with_note(outcome, risks, sandbox.shorten_paths(_note(error.errors)))


def _nvcc_only_construct(errors: Sequence[str]) -> str | None:
    """Name the first construct among the errors that needs nvcc, with its place."""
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


def _report(error: SourceError, tools: Toolchain) -> str:
    """Format the errors, followed by the package that has each missing header."""
    cuda = release(tools.get("nvcc") or tools["nvrtc"])[0]
    return "\n".join([str(error), *libraries.advice(error.errors, cuda)])


def _advice(error: SourceError, tried: Toolchain, remedy: str) -> str:
    """Format the errors, followed by a fix if a limit of NVRTC is their cause."""
    lines = [_report(error, tried)]
    if lines == [str(error)] and (found := _nvcc_only_construct(error.errors)):
        if found.startswith("the header"):
            remedy = f"If it is yours, add its folder to `include`. Otherwise {remedy}"
        if "cub/cub.cuh" in found:
            other = "include only what the kernels use, such as cub/block/block_reduce.cuh"
        else:
            other = "put the host code under #ifndef __CUDACC_RTC__"
        lines.append(f"NVRTC cannot take {found}. {remedy[0].upper()}{remedy[1:]}, or {other}.")
    return "\n".join(lines)
