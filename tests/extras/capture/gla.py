"""`chunk_gla` of flash-linear-attention, forward and backward, with one config for each key."""

import gc

import torch
import triton
from fla.ops.gla import chunk_gla

for item in gc.get_objects():
    if issubclass(type(item), triton.runtime.Autotuner):
        del item.configs[1:]


def step(batch, length, **options):
    q, k, v, g = (
        torch.randn(batch, length, 4, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for _ in range(4)
    )
    output, _ = chunk_gla(q, k, v, torch.nn.functional.logsigmoid(g), **options)
    output.sum().backward()
    return output


if __name__ == "__main__":
    bounds = torch.tensor([0, 100, 256], device="cuda")
    results = step(2, 256), step(1, 256, cu_seqlens=bounds)
