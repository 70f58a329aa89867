"""The compile side of a JIT. It makes a kernel again in a worker, away from its program."""

import inspect
import json
import time
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from kbundle.binaries.cubin import Cubin
from kbundle.compiler.backend import Backend
from kbundle.compiler.jobs import Job, Outcome, Toolchain
from kbundle.compiler.ready.parameters import from_symbol
from kbundle.compiler.revision import revision
from kbundle.compiler.sandbox import Sandbox
from kbundle.hooks.table import JITS
from kbundle.model.builds import Artifact, hidden
from kbundle.model.code import Module
from kbundle.model.definitions import Definitions
from kbundle.model.encoding import typed
from kbundle.model.recipe import Program
from kbundle.model.specializations import Specialization
from kbundle.system.versions import ABSENT, installed_version


class JitBackend(Backend):
    """Its `name` is that of its row. No recipe can name it."""

    def revision(self) -> str:
        return revision(Path(__file__), Path(inspect.getfile(type(self))).parent)

    def toolchain(self, program: Program) -> Toolchain:
        return {self.name: self.version(self.name)}

    def version(self, tool: str) -> str:
        return installed_version(*JITS[tool].distributions) if tool == self.name else ABSENT

    def run(self, job: Job, sandbox: Sandbox) -> Outcome:
        payload, call = json.loads(sandbox.read(job.unit.program.source) or b"")
        wanted = Specialization.from_json(call, Definitions.of(payload, {}), job.unit.target.sm)
        return self.compile(wanted, sandbox, self.toolchain(job.unit.program))

    @abstractmethod
    def compile(self, wanted: Specialization, sandbox: Sandbox, tools: Toolchain) -> Outcome:
        """The outcome's one entry is the kernel's name.

        A rejection may name a line of a definition as `<captured NAME>:LINE`.
        """

    @abstractmethod
    def texts(self, definitions: Definitions) -> Mapping[str, str]:
        """By name, what an edit changes and another closure from the same factory does not.

        If that is nothing, a call is never carried over to edited definitions. Raises as decoding
        JSON does, if the payload is not one of this JIT's.
        """

    def inputs(self, definitions: Definitions) -> Mapping[str, object]:
        """The payload under labels for people, by which a miss says what has changed."""
        return {f"its {name}": hidden(value) for name, value in definitions.payload.items()}

    def anonymous(self, definitions: Definitions) -> tuple[str, list[str]] | None:
        """A digest that renaming modules does not change, and those modules in a fixed order."""
        return None

    def renamed(self, wanted: Specialization, modules: Mapping[str, str]) -> Specialization:
        """As it would be if these modules had other names."""
        return wanted


class TracedBackend(JitBackend):
    """For a JIT that traces. One compile may make several kernels, which are launched together."""

    text: str
    """The key of the payload that has the compiler's input."""

    def texts(self, definitions: Definitions) -> Mapping[str, str]:
        typed(definitions.payload[self.text], str)
        return {}

    def outcome(
        self,
        wanted: Specialization,
        tools: Toolchain,
        image: bytes,
        began: float,
        launcher: bytes = b"",
        shared: int = 0,
    ) -> Outcome:
        """Describe a compiled cubin by its largest kernel.

        `began` is the `time.monotonic()` at which the compile started.
        """
        seconds = time.monotonic() - began
        symbol = max((cubin := Cubin(image)).kernels, key=lambda k: len(cubin.machine_code(k)))
        function = cubin.function(symbol, from_symbol(symbol, cubin.parameter_slots(symbol)))
        found = {wanted.kernel: replace(function, dynamic_shared=shared)}
        artifacts = (Artifact.of("launcher", launcher),) if launcher else ()
        return Outcome(
            tools, Module(image, cubin.cuda), found, artifacts=artifacts, seconds=seconds
        )

    def rejection(
        self, wanted: Specialization, tools: Toolchain, cause: str, *, cacheable: bool = True
    ) -> Outcome:
        placed = f"<captured {wanted.kernel}>:1: {cause}"
        return Outcome(tools, rejected={wanted.kernel: placed}, cacheable=cacheable)
