"""Runs the front end once for a file of many kernels, and assembles any of them from its PTX."""

from collections import Counter

from kbundle.compiler.cuda import signatures, wrapper
from kbundle.compiler.cuda.batch import (
    CompileAttempt,
    Compiler,
    SourceError,
    assemble_batch,
    read_outcome,
)
from kbundle.compiler.cuda.patterns import is_spellable, listed_kernels
from kbundle.compiler.cuda.ptx import without_other_kernels
from kbundle.compiler.cuda.variables import annotated_names
from kbundle.compiler.jobs import Job, Outcome, Translation
from kbundle.compiler.sandbox import Sandbox


def whole_ptx(compiler: Compiler) -> str:
    """Return the PTX of every kernel that the source itself defines. Raises SourceError."""
    if not (attempt := compiler.translate([])).succeeded:
        raise SourceError(wrapper.errors(attempt.log) or [attempt.log])
    return attempt.ptx


def translate(compiler: Compiler, sandbox: Sandbox) -> Outcome:
    names = listed_kernels(ptx := whole_ptx(compiler))
    counts = Counter(names.values())
    symbols = {name: s for s, name in names.items() if counts[name] == 1 and is_spellable(name)}
    spelled = {name: symbol for name, symbol in symbols.items() if signatures.spells_types(symbol)}
    if unknown := [name for name in symbols if name not in spelled]:
        found = compiler.resolve(unknown)
        spelled |= {n: probe for n, probe in found.probes.items() if found.symbols[n] == symbols[n]}
    translation = Translation(ptx, symbols, spelled, annotated_names(sandbox.texts()))
    return Outcome(compiler.toolchain, translation=translation)


def assemble(compiler: Compiler, job: Job, translation: Translation) -> Outcome:
    symbols = {entry: translation.symbols[entry] for entry in job.entries}
    ptx = without_other_kernels(translation.ptx, set(symbols.values()))
    cubin, rejected = assemble_batch(compiler, ptx, symbols)
    if not cubin:
        return Outcome(compiler.toolchain, rejected=rejected)
    attempt = CompileAttempt(True, "", ptx, cubin, symbols, translation.signatures)
    return read_outcome(compiler, job, attempt, rejected, translation.annotated)
