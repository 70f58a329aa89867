"""Compiles many entries as one program, and drops only the entries that the compiler rejects."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from kbundle.binaries.cubin import Cubin
from kbundle.compiler.cuda import signatures, wrapper
from kbundle.compiler.cuda.branch_risks import BranchRisk
from kbundle.compiler.cuda.identity import identified
from kbundle.compiler.cuda.ptx import Ptx
from kbundle.compiler.cuda.variables import annotated_names, variables
from kbundle.compiler.jobs import CrashError, Job, Outcome, Toolchain
from kbundle.compiler.sandbox import Sandbox
from kbundle.model.code import Module
from kbundle.model.errors import CompileError

BAD_PTXAS_OPTION = re.compile(r"^ptxas fatal *: .*(?:option|argument)", re.MULTILINE)
_UNPARSED = re.compile(r"^ptxas .*, line \d+; (?:error|fatal)", re.MULTILINE)
_MISSING_FILE = re.compile(r"(?:cannot|could not) open source file|No such file or directory")


class SourceError(Exception):
    """The source does not compile, whichever entries are asked for."""

    def __init__(self, errors: Sequence[str]) -> None:
        super().__init__(wrapper.summary(errors))
        self.errors = errors


@dataclass(frozen=True)
class CompileAttempt:
    succeeded: bool
    log: str
    ptx: str = ""
    cubin: bytes = b""
    symbols: Mapping[str, str] = field(default_factory=dict)
    probes: Mapping[str, str] = field(default_factory=dict)
    """For each entry, the symbol that spells its signature."""


class Compiler(Protocol):
    """A CUDA C++ compiler, set up for one translation unit."""

    @property
    def toolchain(self) -> Toolchain: ...

    @property
    def cuda(self) -> int: ...

    def compile(self, entries: Sequence[str], only: Sequence[str] | None) -> CompileAttempt:
        """Compile to a cubin. If `only` is given, the cubin has the code of those symbols alone."""

    def translate(self, entries: Sequence[str]) -> CompileAttempt:
        """Compile as far as PTX."""

    def resolve(self, entries: Sequence[str]) -> CompileAttempt:
        """Compile only as far as it takes to learn the entries' symbols and probes."""

    def assemble(self, ptx: str, symbols: Sequence[str]) -> CompileAttempt:
        """Assemble the kernels named by `symbols` from `ptx`. The unit's source is not read."""

    def diagnose(self, epilogue: str) -> str:
        """Return the front end's log for the source followed by `epilogue`."""

    def branch_risks(self) -> list[BranchRisk]:
        """List where the last compile may have taken the wrong branch of an `#if`."""


def compile_batch(compiler: Compiler, job: Job, sandbox: Sandbox) -> Outcome:
    """Compile the job's entries, retrying without each entry that the compiler rejects.

    Raises SourceError if no entry is to blame, in which case another compiler may succeed.
    """
    entries = list(job.entries)
    known = dict(zip(entries, job.symbols, strict=True)) if job.symbols else None
    rejected: dict[str, str] = {}

    def compile_some(some: Sequence[str]) -> CompileAttempt:
        return compiler.compile(some, [known[entry] for entry in some] if known else None)

    while entries and not (attempt := compile_some(entries)).succeeded:
        if wrapper.errors(attempt.log):
            blamed = _blame_front_end(compiler, entries, attempt.log)
        elif known is None and (names := compiler.translate(entries)).succeeded:
            # The assembler failed. It may have been on a kernel of this file that nobody wants.
            known = dict(names.symbols)
            if not (blamed := _blame_assembler(known, attempt.log)):
                continue
        else:
            blamed = _blame_assembler({e: known[e] for e in entries} if known else {}, attempt.log)
        rejected |= blamed or _bisect(entries, attempt.log, compile_some)
        entries = [entry for entry in entries if entry not in rejected]

    if not entries:
        return Outcome(compiler.toolchain, rejected=rejected)
    return read_outcome(compiler, job, attempt, rejected, annotated_names(sandbox.texts()))


def assemble_batch(
    compiler: Compiler, ptx: str, symbols: Mapping[str, str]
) -> tuple[bytes, dict[str, str]]:
    """Assemble the entries that the assembler accepts.

    Return their cubin, which is empty if there are none, and the message for each rejected entry.
    """
    rejected: dict[str, str] = {}

    def assemble(some: Sequence[str]) -> CompileAttempt:
        return compiler.assemble(ptx, [symbols[entry] for entry in some])

    while entries := [entry for entry in symbols if entry not in rejected]:
        if (attempt := assemble(entries)).succeeded:
            return attempt.cubin, rejected
        if _UNPARSED.search(attempt.log):
            rejected |= dict.fromkeys(entries, _error_lines(attempt.log))
        else:
            blamed = _blame_assembler({entry: symbols[entry] for entry in entries}, attempt.log)
            rejected |= blamed or _bisect(entries, attempt.log, assemble)
    return b"", rejected


def read_outcome(
    compiler: Compiler,
    job: Job,
    attempt: CompileAttempt,
    rejected: dict[str, str],
    annotated: Collection[str],
) -> Outcome:
    """Build the outcome from `attempt`, which compiled the entries that are not `rejected`."""
    cubin = Cubin(attempt.cubin)
    if job.symbols and (strays := set(cubin.kernels) - set(attempt.symbols.values())):
        cause = f"{job.unit.program.source}: the compiler also emitted {min(strays)}."
        fix = "Move that kernel to another source file, or ship it too."
        if "--device-debug" in job.unit.program.options:
            cause += " With -G it keeps every kernel of a file."
            fix = "Use -lineinfo, or ship them all."
        raise CompileError(cause, fix)
    functions, kernels, ptx = {}, set(cubin.kernels), Ptx(attempt.ptx)
    for entry in [entry for entry in job.entries if entry not in rejected]:
        if (symbol := attempt.symbols[entry]) not in kernels:
            rejected[entry] = wrapper.not_a_kernel(entry)
            continue
        try:
            parameters = signatures.parameters(attempt.probes[entry], cubin.parameter_slots(symbol))
        except ValueError:
            rejected[entry] = (
                f"entry `{entry}`: its parameter types are too intricate to read. "
                "Gather them in a struct with a short name."
            )
        else:
            function = cubin.function(symbol, parameters)
            functions[entry] = identified(function, cubin, ptx, job.unit, compiler.toolchain)
    module = Module(attempt.cubin, compiler.cuda, variables(ptx, kernels, annotated))
    return Outcome(compiler.toolchain, module, functions, rejected)


def _blame_front_end(compiler: Compiler, entries: Sequence[str], log: str) -> dict[str, str]:
    """Return the front end's message for each faulty entry.

    The cheap tests go first, since `diagnose` parses the headers again.
    """
    errors = wrapper.errors(log)
    if any(map(_MISSING_FILE.search, map(wrapper.headline, errors))):
        raise SourceError(errors)
    if len(entries) == 1 and all(map(wrapper.is_deliberate, errors)):
        return {entries[0]: wrapper.explain(entries[0], errors)}
    if not all(map(wrapper.names_entry, errors)) and (own := wrapper.errors(compiler.diagnose(""))):
        raise SourceError(own)
    if len(entries) == 1:
        return {entries[0]: wrapper.explain(entries[0], errors)}
    return wrapper.blame(entries, log, log) or wrapper.blame(
        entries, log, compiler.diagnose(wrapper.instantiations(entries))
    )


def _blame_assembler(symbols: Mapping[str, str], log: str) -> dict[str, str]:
    lines = [line.strip() for line in log.splitlines() if re.match(r"ptxas (error|fatal)", line)]
    found = {e: [line for line in lines if f"'{symbol}'" in line] for e, symbol in symbols.items()}
    return {e: "\n".join(own).replace(symbols[e], e) for e, own in found.items() if own}


def _bisect(
    entries: Sequence[str], log: str, assemble: Callable[[Sequence[str]], CompileAttempt]
) -> dict[str, str]:
    """Find the faulty entries by halving: the last resort, for an error that names no entry."""
    if len(entries) == 1:
        errors = wrapper.errors(log)
        return {entries[0]: wrapper.explain(entries[0], errors) if errors else _error_lines(log)}
    blamed: dict[str, str] = {}
    for half in (entries[: len(entries) // 2], entries[len(entries) // 2 :]):
        if not (attempt := assemble(half)).succeeded:
            blamed |= _bisect(half, attempt.log, assemble)
    if not blamed:
        # Each half compiles, but they overflow something together, such as constant memory.
        raise CrashError(log.strip())
    return blamed


def _error_lines(log: str) -> str:
    return "\n".join(line for line in log.splitlines() if re.search("(?i)error|fatal", line)) or log
