"""Compiles a captured kernel from its description, in a worker that never sees its program."""

import os
import time
from collections.abc import Mapping
from typing import Any

from kbundle.compiler.jobs import Outcome, Toolchain
from kbundle.compiler.python.loading import Rejected
from kbundle.compiler.sandbox import Sandbox
from kbundle.compiler.triton.compiled import describe_compiled
from kbundle.compiler.triton.invocation import compile_source, prepare
from kbundle.jits.triton import renaming
from kbundle.jits.triton.front_end import PINNED_OPTIONS, module_digest, source_of
from kbundle.model.builds import hidden
from kbundle.model.captured import EVIDENCE
from kbundle.model.definitions import Definitions
from kbundle.model.specializations import Specialization
from kbundle.providers.captured.backend import JitBackend

_LOCAL_METADATA = ("hash", "target", "TRITON_DISABLE_LINE_INFO")


class CapturedTriton(JitBackend):
    name = "triton"

    def compile(self, wanted: Specialization, sandbox: Sandbox, tools: Toolchain) -> Outcome:
        variables = {name: str(value) for name, value in wanted.environment.items()}
        target = prepare(wanted.target, sandbox, variables)
        # These import Triton.
        from kbundle.jits.triton import questions
        from kbundle.jits.triton.namespaces import back_end_digest, language_digest
        from kbundle.jits.triton.rebuilding import Rebuilder

        if absent := _use_files(wanted):
            cause = f"it was compiled with {absent}, which is missing or differs on this machine."
            return Outcome(tools, rejected={wanted.kernel: cause}, cacheable=False)
        began = time.monotonic()
        driver = questions.answer(target, wanted, self.texts(wanted.definitions).values())
        try:
            rebuilder = Rebuilder(wanted.definitions.payload)
            source = source_of(
                rebuilder.kernel(), wanted, lambda _, leaf: rebuilder.value(leaf.value)
            )
            if symbol := wanted.symbol:
                source.fn._repr = lambda _: symbol
            options = {name: rebuilder.value(v) for name, v in wanted.options.items()}
            digests = _record_front_end(source)
            compiled = compile_source(source, target, PINNED_OPTIONS | options, rebuilder.locate)
        except Rejected as rejection:
            return Outcome(tools, rejected={wanted.kernel: str(rejection)}, asked=driver.asked)
        seconds = time.monotonic() - began
        module, function = describe_compiled(compiled, source.signature)
        # A kernel that asks about a GPU by number may get another GPU's answers. With no digest of
        # the language, production always checks its IR.
        language = "" if driver.used_device_ordinal else language_digest(source.fn.is_gluon())
        evidence = [language, digests[0][:16], back_end_digest()]
        metadata, found = _metadata(compiled) | {EVIDENCE: evidence}, {wanted.kernel: function}
        return Outcome(
            tools,
            module,
            found,
            metadata=metadata,
            front_end=digests[0],
            asked=driver.asked,
            seconds=seconds,
        )

    def texts(self, definitions: Definitions) -> Mapping[str, str]:
        defined = definitions.payload["defined"].items()
        if not (texts := {name: item["source"] for name, item in defined if "source" in item}):
            raise ValueError("a kernel's source has no function")
        return texts

    def inputs(self, definitions: Definitions) -> Mapping[str, object]:
        found: dict[str, object] = {}
        for name, item in definitions.payload["defined"].items():
            found[f"the definition of {name}"] = hidden({**item, "scope": None})
            for read, value in item.get("scope", {}).items():
                is_number = isinstance(number := _unwrapped(value), int | float)
                found[f"{read} in {name}"] = number if is_number else hidden(value)
        return found

    def anonymous(self, definitions: Definitions) -> tuple[str, list[str]] | None:
        return renaming.anonymous(definitions)

    def renamed(self, wanted: Specialization, modules: Mapping[str, str]) -> Specialization:
        return renaming.renamed(wanted, modules)


def _unwrapped(value: Any) -> Any:
    """Return the value inside an encoded `tl.constexpr`. Any other value is returned as it is."""
    return value.get("constexpr", value) if isinstance(value, dict) else value


BACKEND = CapturedTriton()


def _use_files(wanted: Specialization) -> str | None:
    """Point Triton at the ptxas and libdevice that replace its own.

    Returns the name of one that is missing or differs here, or None.
    """
    from triton.backends.nvidia import compiler

    from kbundle.jits.triton.tools import LIBDEVICE, assembler_knob, names_of

    assembler = assembler_knob(wanted.target.sm).key
    contents = {LIBDEVICE: wanted.environment.get(LIBDEVICE), assembler: wanted.assembler}
    for variable, content in contents.items():
        if content:
            os.environ[variable] = path = wanted.files.get(str(content), "")
            if content not in names_of(path):
                return path or variable
    # This cache holds the PTX version of whichever assembler an earlier job used.
    compiler.get_features.cache_clear()
    return None


def _record_front_end(source: Any) -> list[str]:
    """Return a list that gets the IR's digest as `source` is compiled, saving a second pass."""
    digests, make_ir = [], source.make_ir

    def recording(*args: Any) -> Any:
        digests.append(module_digest(module := make_ir(*args)))
        return module

    source.make_ir = recording
    return digests


def _metadata(compiled: Any) -> dict[str, Any]:
    facts = compiled.metadata._asdict() | {"extern_libs": []}
    return {name: value for name, value in facts.items() if name not in _LOCAL_METADATA}
