"""Trains a compiled attention block, and runs a dynamic graph. torch chooses the attention."""

import torch
import torch.nn.functional as F
from saving import IN_PRODUCTION, save
from torch._dynamo.utils import counters


@torch.compile(fullgraph=True)
def block(x, weight):
    projected = F.linear(F.layer_norm(x, [128]), weight.half())
    q, k, v = projected.view(2, 128, 3, 2, 64).permute(2, 0, 3, 1, 4)
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return F.gelu(attended + v)


@torch.compile(fullgraph=True, dynamic=True)
def centre(x):
    return x - x.amax(-1, keepdim=True)


torch.manual_seed(0)
weight = (torch.randn(384, 128, device="cuda") / 12).requires_grad_()
outputs = {}
# The first step races each kernel's configs, so a loser may have written its outputs.
for step in range(2):
    result = block(torch.randn(2, 128, 128, device="cuda", dtype=torch.float16), weight)
    result.backward(torch.randn_like(result))
    outputs |= {f"result {step}": result, f"gradient {step}": weight.grad}
    weight.grad = None
for rows in (60, 201, 7) if IN_PRODUCTION else (48,):
    outputs[f"centred {rows}"] = centre(torch.randn(rows, 96, device="cuda"))

save(
    outputs,
    graphs_loaded=counters["aot_autograd"]["autograd_cache_hit"],
    graphs_generated=counters["inductor"]["fxgraph_cache_miss"],
)
