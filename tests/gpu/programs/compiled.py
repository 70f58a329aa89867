"""A compiled attention block, forward and backward. torch chooses the attention for the card."""

import sys

import numpy as np
import torch
import torch.nn.functional as F


@torch.compile(fullgraph=True)
def block(x, weight):
    projected = F.linear(F.layer_norm(x, [128]), weight.half())
    q, k, v = projected.view(2, 128, 3, 2, 64).permute(2, 0, 3, 1, 4)
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return x + F.gelu(attended.transpose(1, 2).flatten(2))


torch.manual_seed(0)
x = torch.randn(2, 128, 128, device="cuda", dtype=torch.float16)
weight = (torch.randn(384, 128, device="cuda") / 12).requires_grad_()
result = block(x, weight)
result.backward(torch.randn_like(result))
outputs = {"result": result, "gradient": weight.grad}

for path in sys.argv[1:]:
    np.savez(path, **{name: x.detach().float().cpu().numpy() for name, x in outputs.items()})
