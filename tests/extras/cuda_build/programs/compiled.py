"""Graphs whose kernels depend on what torch itself decides for CUDA."""

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention

x = torch.ones(64, device="cuda")
a = torch.ones(8, 8, device="cuda")


@torch.compile
def constants(x, a):
    folded = x.sin() + torch.full((64,), 7.0, device=x.device).to(torch.int32)
    return folded, a[:, [0, 2]] * 2, a * torch.tensor(2.5).to(a.device)


@torch.compile(mode="reduce-overhead")
def attend(q):
    normed = F.silu(F.rms_norm(q, [64]))
    return F.scaled_dot_product_attention(normed, normed, normed, dropout_p=0.1).float().sum(-1)


constants(x, a)
q = torch.ones(2, 4, 128, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
for _ in range(3):
    attend(q).sum().backward()
    q.grad = None
with torch.no_grad():
    torch.compile(flex_attention)(q, q, q)
torch._dynamo.config.enable_aot_compile = True  # It is off by default in 2.11.
torch.compile(lambda x: x.cos() * 5, fullgraph=True).aot_compile(((x,), {}))(x)
