"""The back end for captured kernels. No recipe can name it."""

import json
from collections import namedtuple
from dataclasses import replace
from typing import Any

from kbundle.compiler.backend import ABSENT, Backend
from kbundle.compiler.jobs import Job, Outcome, Toolchain
from kbundle.compiler.python.loading import Rejected
from kbundle.compiler.python.versions import require_version
from kbundle.compiler.sandbox import Sandbox
from kbundle.compiler.triton.compiled import describe_compiled
from kbundle.compiler.triton.compiling import OLDEST, compile_source, prepare, triton_version
from kbundle.compiler.triton.front_end import module_digest
from kbundle.compiler.triton.options import PINNED_OPTIONS
from kbundle.model.recipe import Program
from kbundle.model.specializations import Argument, Constant, Group, Specialization

_LOCAL_METADATA = ("hash", "target", "TRITON_DISABLE_LINE_INFO")


class Captured(Backend):
    name = "captured"
    title = "captured kernels"
    suffixes = ()

    def toolchain(self, program: Program) -> Toolchain:
        shown = replace(program, source=program.source.rpartition("-")[0], language="triton")
        return {"triton": require_version(shown, "triton", triton_version(), OLDEST)}

    def version(self, tool: str) -> str:
        return triton_version() if tool == "triton" else ABSENT

    def run(self, job: Job, sandbox: Sandbox) -> Outcome:
        program, (entry,) = job.unit.program, job.entries
        tools = self.toolchain(program)
        definitions, described = json.loads(sandbox.read(program.source) or b"")
        specialization = Specialization.from_json(described)
        variables = {name: str(value) for name, value in specialization.environment.items()}
        target = prepare(job.unit.target, sandbox, variables)
        from kbundle.compiler.captured.rebuilding import Rebuilder  # It imports Triton.

        try:
            rebuilder = Rebuilder(definitions)
            source = _source(rebuilder, specialization)
            options = {name: rebuilder.value(v) for name, v in specialization.options.items()}
            digests = _record_front_end(source)
            compiled = compile_source(source, target, PINNED_OPTIONS | options, rebuilder.locate)
        except Rejected as rejection:
            return Outcome(tools, rejected={entry: str(rejection)})
        module, function = describe_compiled(compiled, source.signature)
        return Outcome(
            tools, module, {entry: function}, metadata=_metadata(compiled), front_end=digests[0]
        )


BACKEND = Captured()


def _source(rebuilder: Any, specialization: Specialization) -> Any:
    from triton.compiler import ASTSource
    from triton.experimental.gluon._runtime import GluonASTSource

    constants, attributes = {}, {}
    for path, leaf in specialization.leaves():
        if isinstance(leaf, Constant):
            constants[path] = rebuilder.value(leaf.value)
        elif leaf.is_one:
            constants[path] = 1
        elif leaf.multiple_of > 1:
            attributes[path] = [["tt.divisibility", leaf.multiple_of]]
    signature = {name: _type(argument) for name, argument in specialization.arguments.items()}
    kernel = rebuilder.kernel()
    if symbol := specialization.symbol:
        kernel._repr = lambda _: symbol
    source = GluonASTSource if kernel.is_gluon() else ASTSource
    return source(kernel, signature, constants, attributes)


def _type(argument: Argument) -> Any:
    if isinstance(argument, Group):
        items, make = map(_type, argument.items), namedtuple
        return make(argument.name, argument.fields)(*items) if argument.fields else tuple(items)
    return "constexpr" if isinstance(argument, Constant) or argument.is_one else argument.type


def _record_front_end(source: Any) -> list[str]:
    """The list gets the digest as `source` is compiled, which saves a second pass."""
    digests, make_ir = [], source.make_ir

    def recording(*args: Any) -> Any:
        digests.append(module_digest(module := make_ir(*args)))
        return module

    source.make_ir = recording
    return digests


def _metadata(compiled: Any) -> dict[str, Any]:
    facts = compiled.metadata._asdict() | {"extern_libs": []}
    return {name: value for name, value in facts.items() if name not in _LOCAL_METADATA}
