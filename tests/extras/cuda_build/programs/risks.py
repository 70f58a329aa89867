"""Each compiled function leaves one risk open, unless the program is told to follow the advice."""

import sys

import torch

FOLLOWS_ADVICE = "advised" in sys.argv


class Cached(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(8))
        self.register_buffer("cache", torch.ones(1, 1, 8))

    def forward(self, x):
        return self.cache * self.weight + x


def automatic(x):
    return x + 1


def padded(x):
    return x + 2 if x.size(0) % 4 else x + 1


def square(x):
    return x + 1


def frozen(x):
    return x + 1


def own_back_end(graph, arguments):
    """A server that compiles for itself decides for itself which sizes get a graph."""
    return torch._inductor.compile_fx.compile_fx(graph, arguments)


def call(function, *shapes, marked=False, **options):
    compiled = torch.compile(function, **options)
    for shape in shapes:
        x = torch.empty(shape, device="cuda")
        if marked:
            torch._dynamo.mark_dynamic(x, 0)
        compiled(x)


call(Cached().cuda(), (4, 8), *[(1, 8)] * FOLLOWS_ADVICE, marked=FOLLOWS_ADVICE)
call(automatic, 3, 1, 5, marked=FOLLOWS_ADVICE)
call(padded, 6, 1, *[4] * FOLLOWS_ADVICE, dynamic=True)
call(square, (6, 6), *[(6, 7), (1, 6), (6, 1)] * FOLLOWS_ADVICE, dynamic=True)
call(frozen, 3, backend=own_back_end)
