"""Runs CuTe's compiler on a traced module, in a worker that never sees its program."""

from kbundle.compiler.jobs import Outcome, Toolchain
from kbundle.compiler.sandbox import Sandbox
from kbundle.jits.cute import NAME, lowered
from kbundle.model.specializations import Specialization
from kbundle.providers.captured.backend import TracedBackend


class Cute(TracedBackend):
    name, text = NAME, "module"

    def compile(self, wanted: Specialization, sandbox: Sandbox, tools: Toolchain) -> Outcome:
        from cutlass._mlir import ir
        from cutlass.cutlass_dsl import CuTeDSL

        from kbundle.jits.cute.describing import cuda_version

        payload = wanted.definitions.payload
        if (here := cuda_version()) != payload["cuda"]:
            cause = f"it was traced for CuTe DSL's CUDA {payload['cuda']}, and this is {here}."
            return self.rejection(wanted, tools, cause, cacheable=False)
        with ir.Context() as context, ir.Location.unknown():
            context.enable_multithreading(False)
            try:
                module = ir.Module.parse(payload["module"])
                CuTeDSL._get_dsl().compiler_provider.compile(module, payload["pipeline"])
                host, cubin = lowered.split(module.operation.get_asm())
            except Exception as error:  # MLIR's, and its own of several kinds.
                return self.rejection(wanted, tools, f"{error!s:.2000}")
        return self.outcome(wanted, tools, cubin, launcher=host.encode())


BACKEND = Cute()
