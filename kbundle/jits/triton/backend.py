"""Compiles a captured kernel from its description, in a worker that never sees its program."""

from collections import namedtuple
from typing import Any

from kbundle.compiler.jobs import Outcome, Toolchain
from kbundle.compiler.python.loading import Rejected
from kbundle.compiler.sandbox import Sandbox
from kbundle.compiler.triton.compiled import describe_compiled
from kbundle.compiler.triton.invocation import compile_source, prepare
from kbundle.jits.triton.front_end import PINNED_OPTIONS, module_digest
from kbundle.model.definitions import Definitions
from kbundle.model.specializations import Argument, Constant, Group, Specialization
from kbundle.providers.captured.backend import JitBackend

_LOCAL_METADATA = ("hash", "target", "TRITON_DISABLE_LINE_INFO")


class CapturedTriton(JitBackend):
    name = "triton"

    def compile(self, wanted: Specialization, sandbox: Sandbox, tools: Toolchain) -> Outcome:
        variables = {name: str(value) for name, value in wanted.environment.items()}
        target = prepare(wanted.target, sandbox, variables)
        from kbundle.jits.triton.rebuilding import Rebuilder  # It imports Triton.

        try:
            rebuilder = Rebuilder(wanted.definitions.payload)
            source = _source(rebuilder, wanted)
            options = {name: rebuilder.value(v) for name, v in wanted.options.items()}
            digests = _record_front_end(source)
            compiled = compile_source(source, target, PINNED_OPTIONS | options, rebuilder.locate)
        except Rejected as rejection:
            return Outcome(tools, rejected={wanted.kernel: str(rejection)})
        module, function = describe_compiled(compiled, source.signature)
        found = {wanted.kernel: function}
        return Outcome(tools, module, found, metadata=_metadata(compiled), front_end=digests[0])

    def texts(self, definitions: Definitions) -> frozenset[str]:
        defined = definitions.payload["defined"].values()
        if not (texts := frozenset(item["source"] for item in defined if "source" in item)):
            raise ValueError("a kernel's source has no function")
        return texts


BACKEND = CapturedTriton()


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
