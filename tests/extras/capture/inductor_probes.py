"""Writes what torch traces in a dry run. `python -m ... OUTPUT`"""

import json
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.proxy_tensor import make_fx

from kbundle.dryrun.imitation.fake_backward import gradients
from tests.extras.capture.scenarios import start


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, factor, x):
        ctx.factor = factor
        return x * factor, x + 1

    @staticmethod
    def backward(ctx, first, second):
        return None, first * ctx.factor + second


def backward_graph(engine):
    def joint(x, weight, bias):
        h = F.layer_norm(x @ weight + bias, (8,), bias.float())
        first, second = (h.softmax(-1) * h + Scale.apply(2.0, x)[0]).chunk(2)
        outputs = [(first * second.sin()).sum(), h]
        return engine(outputs, list(map(torch.ones_like, outputs)), [x, weight, bias])

    inputs = torch.ones(4, 8), torch.ones(8, 8), torch.ones(8, dtype=torch.bfloat16)
    traced = make_fx(joint, tracing_mode="symbolic")(*(x.requires_grad_() for x in inputs))
    traced.graph.eliminate_dead_code()
    # By position, since dead nodes have taken some names.
    places = {node: place for place, node in enumerate(traced.graph.nodes)}
    return str([(str(n.target), torch.fx.map_arg(n.args, places.get)) for n in places])


def devices_compiled_for():
    devices = []

    def backend(graph, inputs):
        devices.append(inputs[0].device.type)
        return graph

    compiled = torch.compile(lambda x: x + 1, backend=backend)
    for device in ("cpu", "cuda", "cuda", "cpu"):
        compiled(torch.ones(4, device=device))
    return devices


def constant_graph():
    graphs = []
    backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph.code) or graph)
    compiled = torch.compile(lambda x: x * torch.tensor(2.0, device="cuda"), backend=backend)
    compiled(torch.ones(4, device="cuda"))
    return graphs[0]


def state_of_a_compiled_optimiser():
    weight = torch.ones(4, device="cuda", requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimiser = torch.optim.AdamW([weight])
    torch.compile(optimiser.step, backend="eager")()
    return {name: value.device.type for name, value in optimiser.state[weight].items()}


def torchs_engine(outputs, seeds, inputs):
    return torch.autograd.grad(outputs, inputs, seeds)


def our_engine(*args):
    with torch.no_grad():
        return gradients(*args)


if __name__ == "__main__":
    found = {"backward": [backward_graph(our_engine), backward_graph(torchs_engine)]}
    start(imitate=True)
    found |= {"devices": devices_compiled_for(), "constant": constant_graph()}
    found["state"] = state_of_a_compiled_optimiser()
    Path(sys.argv[1]).write_text(json.dumps(found))
