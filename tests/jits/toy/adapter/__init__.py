"""The toy's adapter. The tests copy this folder to `kbundle/jits/toy`."""

import importlib
from contextlib import nullcontext
from functools import partial
from operator import itemgetter

from kbundle.hooks.patching import patch
from kbundle.jits.traced import Traced
from kbundle.model.definitions import Definitions
from kbundle.model.rules import Rules
from kbundle.model.specializations import Constant, Passed, Specialization
from kbundle.model.targets import Target
from kbundle.model.winners import Decision, TuningKey
from kbundle.providers.captured.answers import Question
from kbundle.runtime.arguments.packing import Field, Packing
from kbundle.runtime.devices.current import current_device
from kbundle.runtime.devices.geometry import Geometry
from kbundle.runtime.launch.launcher import Launcher
from kbundle.runtime.launch.uses import note_use

NAME = __name__.rpartition(".")[2]
toy = importlib.import_module(NAME)


def compilation_of(kernel, multiple, constants):
    sm, name = current_device().profile.sm, f"{NAME}.{kernel.name}"
    definitions = Definitions.of({"text": kernel.text}, {name: kernel.place})
    arguments = {"x": Passed("*f32"), "n": Passed("i32", multiple)}
    arguments |= {name: Constant(value) for name, value in constants.items()}
    stock = partial(toy.compile_cubin, kernel.text, {"N_MULTIPLE": multiple, **constants}, sm)
    return Traced(Specialization(NAME, Target(sm), definitions, name, arguments), stock)


class Call:
    jit, stream = NAME, 0

    def __init__(self, tuned, configs, key, x, n):
        self.kernel, self.configs, self.x, self.n = tuned.kernel, configs, x, n
        self.multiple, self.device = 1 if n % 16 else 16, current_device().profile
        self.target = Target(self.device.sm)
        self.key = TuningKey(f"{NAME}.{self.kernel.name}", {}, ("key",), (key,))

    def wanted(self, config):
        return compilation_of(self.kernel, self.multiple, self.configs[config]).wanted

    def runs(self, config):
        try:
            return bool(self.kernel.build(self.multiple, self.configs[config]))
        except toy.ToyError:
            return False

    def trial(self, config):
        return nullcontext(partial(self.kernel, self.x, self.n, **self.configs[config]))


def install(answers, cache):
    stock_build, stock_call = toy.Kernel.build, toy.Tuned.__call__

    def build(self, multiple, constants):
        compilation = compilation_of(self, multiple, constants)
        code = None if answers.skips(compilation.wanted.kernel) else answers.code(compilation)
        return launcher_of(code) if code else stock_build(self, multiple, constants)

    def entrants(self, key, x, n):
        chosen, possible_winners = answers.narrow(Call(self, self.configs, key, x, n))
        vars(self).setdefault("rivals", {})[key] = possible_winners and possible_winners.among(
            self.configs
        )
        return [self.configs[config] for config in chosen]

    def call(self, key, x, n):
        if possible_winners := vars(self).get("rivals", {}).get(key):
            possible_winners.cover(Call(self, possible_winners.configs, key, x, n))
        stock_call(self, key, x, n)

    def pads(size, clock):
        key = TuningKey(f"{NAME}.padding", {}, ("size",), (size,))
        question = Question(NAME, key, current_device().profile, {"pad": False})
        if not (decision := answers.decide(question)):
            times = sorted([("padded", clock(True)), ("default", clock(False))], key=itemgetter(1))
            decision = Decision({"pad": times[0][0] == "padded"}, dict(times))
            answers.decide(question, decision)
        return decision.config["pad"]

    importlib.import_module(f"{__name__}.hosting").install(answers)
    patch(toy, pads=pads)
    patch(toy.Kernel, build=build)
    patch(toy.Tuned, entrants=entrants, __call__=call)


def launcher_of(code):
    device, function = current_device(), code.variant.function
    fields = [Field(n, n, function.parameters[n], kind, None) for n, kind in enumerate("Qi")]
    packing = Packing(Rules(function.symbol, ()), function, fields)
    launcher = Launcher(device, code.variant, packing, code.residency.acquire(device, code.variant))

    def launch(blocks, x, n):
        launcher.launch(Geometry((blocks, 1, 1), function.block), (x, n), 0)
        note_use(code.choice, 1)

    return launch
