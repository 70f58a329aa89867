"""A matrix product in Helion, which writes a Triton kernel for the given config."""

import helion
import helion.language as hl
import torch


@helion.kernel(config=helion.Config(block_sizes=[64, 64, 32]))
def matmul(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    rows, inner = x.size()
    out = torch.empty([rows, y.size(1)], dtype=x.dtype, device=x.device)
    for row, column in hl.tile(out.size()):
        total = hl.zeros([row, column], dtype=torch.float32)
        for step in hl.tile(inner):
            total = torch.addmm(total, x[row, step], y[step, column])
        out[row, column] = torch.relu(total)
    return out


for size in (256, 256, 512):
    x = torch.randn(size, size, device="cuda", dtype=torch.bfloat16)
    matmul(x, x)
