"""What torch.compile can do: dynamic shapes, users' kernels, custom ops, breaks and training."""

import sys

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch._dynamo.utils import counters
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

timed = []


def bench(self, *args, **kwargs):
    """Launches nothing, and lets the first config win, or the last."""
    timed.append(self.fn.__name__)
    return 1 / len(timed) if "--last" in sys.argv else len(timed)


CachingAutotuner.bench = bench


@triton.jit
def twice(x):
    return x * 2


@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})], key=["n"])
@triton.jit
def double(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, twice(tl.load(x + at, at < n)), at < n)


@triton.jit
def negate(x, y, BLOCK: tl.constexpr):
    tl.store(y + tl.arange(0, BLOCK), -tl.load(x + tl.arange(0, BLOCK)))


@torch.library.custom_op("app::negated", mutates_args=())
def negated(x: torch.Tensor) -> torch.Tensor:
    y = torch.empty_like(x)
    negate[(1,)](x, y, BLOCK=32)
    return y


negated.register_fake(torch.empty_like)


@torch.compile(dynamic=True)
def mixed(x):
    y = torch.empty_like(x)
    double[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x.sin(), y, x.numel())
    y = negated(y) * (torch.tensor(2.0, device=x.device) + 1)
    torch._dynamo.graph_break()
    return y.sum(-1)


@torch.compile(mode="reduce-overhead")
def loss(x, weight):
    q = F.dropout(F.layer_norm(x, (32,), weight), 0.1)
    return F.scaled_dot_product_attention(q, q, q, is_causal=True).square().mean()


for rows in (48, 50):
    mixed(torch.ones(rows, 4096, device="cuda"))
weight = torch.ones(32, device="cuda", requires_grad=True)
loss(torch.ones(2, 2, 16, 32, device="cuda"), weight).backward()
assert weight.grad.is_cuda

with torch.no_grad():
    convolve = torch.nn.Conv2d(16, 32, 3).cuda()
    torch.compile(lambda x: convolve(x).relu())(torch.ones(4, 16, 32, 32, device="cuda"))


@torch.library.custom_op("app::negate_into", mutates_args=["y"])
def negate_into(x: torch.Tensor, y: torch.Tensor) -> None:
    negate[(1,)](x, y, BLOCK=16)


class Exported(torch.nn.Module):
    def forward(self, x):
        negate_into(x, y := torch.empty_like(x))
        return y


x = torch.ones(16, device="cuda")
torch.export.export(Exported(), (x,)).run_decompositions().module()(x)
result = timed, counters["inductor"]["fxgraph_cache_hit"]
