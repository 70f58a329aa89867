"""The toy's compile side."""

from dataclasses import replace

from kbundle.binaries.cubin import Cubin
from kbundle.compiler.jobs import Outcome
from kbundle.model.builds import Artifact
from kbundle.model.code import Module, Parameter
from kbundle.providers.captured.backend import JitBackend

from . import NAME, toy

PARAMETERS = Parameter("pointer", "*f32", 0, 8), Parameter("scalar", "i32", 8, 4, "int32")


class Toy(JitBackend):
    name = NAME

    def compile(self, wanted, sandbox, tools):
        _, n, *_ = wanted.arguments.values()
        macros = {name: item.value for name, item in [*wanted.arguments.items()][2:]}
        text = wanted.definitions.payload["text"]
        try:
            image = toy.compile_cubin(
                text, {"N_MULTIPLE": n.multiple_of, **macros}, wanted.target.sm
            )
        except toy.ToyError as error:
            return Outcome(
                tools, rejected={wanted.kernel: f"<captured {wanted.kernel}>:1: {error}"}
            )
        function = (cubin := Cubin(image)).function(wanted.kernel.partition(".")[2], ())
        function = replace(function, parameters=PARAMETERS, block=(macros["BLOCK"], 1, 1))
        module, found = Module(image, cubin.cuda), {wanted.kernel: function}
        launcher = (Artifact.of("launcher", b"the launcher"),) if "// Hosted" in text else ()
        return Outcome(tools, module, found, artifacts=launcher)

    def texts(self, definitions):
        return {"text": definitions.payload["text"]}


BACKEND = Toy()
