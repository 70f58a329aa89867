"""Replays CUDA graphs on new inputs: one that it captures itself, and one of `reduce-overhead`.

The values are whole numbers, so that the order of a sum does not change it.
"""

import gc

import torch
import triton
import triton.language as tl
from saving import save


@triton.autotune([triton.Config({"BLOCK": block}) for block in (256, 1024)], key=["n"])
@triton.jit
def square(x, out, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, mask=offsets < n)
    tl.store(out + offsets, values * values, mask=offsets < n)


@triton.jit
def accumulate(x, total, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, mask=offsets < n) + tl.load(total + offsets, mask=offsets < n)
    tl.store(total + offsets, values, mask=offsets < n)


@torch.compile(mode="reduce-overhead", fullgraph=True)
def row_products(x, y):
    return (x * y + 1).sum(-1)


def whole_numbers(*shape):
    return torch.randint(1, 10, shape).float().cuda()


def square_into(x, out):
    square[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x))


def add_to(total, x):
    accumulate[(triton.cdiv(len(x), 1024),)](x, total, len(x), BLOCK=1024)


def counted_replay(graph):
    replayed.add(id(graph))
    replay(graph)


replayed, replay = set(), torch.cuda.CUDAGraph.replay
torch.cuda.CUDAGraph.replay = counted_replay
torch.manual_seed(0)
outputs = {}

x, squares, total = whole_numbers(2000), whole_numbers(2000), whole_numbers(2000)
square_into(x, squares)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    square_into(x, squares)
    # This is its first launch, so it is loaded during the capture.
    add_to(total, squares)
# A graph must outlive whatever Python objects its launches made.
gc.collect()
for step in range(3):
    x.copy_(whole_numbers(2000))
    graph.replay()
    outputs[f"total {step}"] = total.clone()

# torch warms up on the first call, records on the second, and only replays from the third.
for step in range(4):
    outputs[f"products {step}"] = kept = torch.zeros(64, device="cuda")
    add_to(kept, row_products(whole_numbers(64, 32), whole_numbers(64, 32)))

save(outputs, graphs_replayed=len(replayed))
