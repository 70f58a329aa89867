"""Calls a kernel with sizes, strides and alignments in production that its workload never has.

The values are whole numbers, so that the order of a sum does not change it.
"""

import torch
import triton
import triton.language as tl
from saving import IN_PRODUCTION, save


@triton.jit
def scale(x, out, sums, n, stride, factor, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets * stride, mask=offsets < n, other=0) * factor
    tl.store(out + offsets, values, mask=offsets < n)
    tl.store(sums + tl.program_id(0), tl.sum(values))


# Triton makes a constant of a 1, and vectorizes by what is a multiple of 16.
UNSEEN = [(1, 3, 0), (1001, 1, 0), (1001, 16, 1)]
torch.manual_seed(0)
outputs = {}
for n, stride, start in UNSEEN if IN_PRODUCTION else [(1024, 1, 0)]:
    x = torch.randint(1, 100, (start + n * stride,)).float().cuda()
    # The margins show a write outside the bounds.
    out, sums = torch.full((n + 64,), -1.0, device="cuda"), torch.full((4,), -1.0, device="cuda")
    scale[(triton.cdiv(n, 512),)](x[start:], out[start:], sums, n, stride, 3.0, BLOCK=512)
    case = f"n={n} stride={stride} start={start}"
    outputs |= {f"scaled {case}": out, f"sums {case}": sums}

save(outputs)
