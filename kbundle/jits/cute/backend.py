"""Runs CuTe's compiler on a traced module, in a worker that never sees its program."""

import re
import time
from collections.abc import Mapping

from kbundle.compiler.jobs import Outcome, Toolchain
from kbundle.compiler.sandbox import Sandbox
from kbundle.jits.cute import NAME, lowered
from kbundle.jits.traced import option_inputs
from kbundle.model.builds import hidden
from kbundle.model.definitions import Definitions
from kbundle.model.specializations import Specialization
from kbundle.providers.captured.backend import TracedBackend


class Cute(TracedBackend):
    name, text = NAME, "module"

    def inputs(self, definitions: Definitions) -> Mapping[str, object]:
        payload = definitions.payload
        words = re.split(r"[\s{}(),]+", payload["pipeline"])
        return {
            "the traced module": hidden(payload["module"]),
            "CuTe DSL's CUDA": payload["cuda"],
            "the list of passes": " ".join(word for word in words if word and "=" not in word),
            **option_inputs(word for word in words if "=" in word),
        }

    def compile(self, wanted: Specialization, sandbox: Sandbox, tools: Toolchain) -> Outcome:
        from cutlass._mlir import ir
        from cutlass.cutlass_dsl import CuTeDSL

        from kbundle.jits.cute.describing import cuda_version

        payload = wanted.definitions.payload
        if (here := cuda_version()) != payload["cuda"]:
            cause = f"it was traced for CuTe DSL's CUDA {payload['cuda']}, and this is {here}."
            return self.rejection(wanted, tools, cause, cacheable=False)
        began = time.monotonic()
        with ir.Context() as context, ir.Location.unknown():
            context.enable_multithreading(False)
            try:
                module = ir.Module.parse(payload["module"])
                CuTeDSL._get_dsl().compiler_provider.compile(module, payload["pipeline"])
                host, cubin = lowered.split(module.operation.get_asm())
            except Exception as error:  # MLIR and CuTe DSL raise errors of several types.
                return self.rejection(wanted, tools, f"{error!s:.2000}")
        return self.outcome(wanted, tools, cubin, began, launcher=host.encode())


BACKEND = Cute()
