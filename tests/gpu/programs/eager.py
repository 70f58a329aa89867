"""Trains through Triton kernels whose results do not depend on the autotuner's choice."""

import torch
import triton
import triton.language as tl
from saving import save


@triton.autotune([triton.Config({"BLOCK": block}) for block in (256, 1024)], key=["n"])
@triton.jit
def gate(x, y, out, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    product = tl.load(x + offsets, mask=offsets < n) * tl.load(y + offsets, mask=offsets < n)
    tl.store(out + offsets, product, mask=offsets < n)


@triton.jit
def row_sum(x, out, row_stride, column_stride, columns, BLOCK: tl.constexpr):
    row, offsets = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * row_stride + offsets * column_stride, offsets < columns, other=0)
    tl.store(out + row, tl.sum(values.to(tl.float32)))


def multiply(x, y):
    out, n = torch.full_like(x, torch.nan), x.numel()
    gate[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y.contiguous(), out, n)
    return out


def sum_rows(x):
    out = torch.full((len(x),), torch.nan, device="cuda")
    row_sum[(len(x),)](x, out, *x.stride(), x.shape[1], triton.next_power_of_2(x.shape[1]))
    return out


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return multiply(x, x)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * multiply(*ctx.saved_tensors, gradient)


torch.manual_seed(0)
layer = torch.nn.Linear(128, 256).cuda()
with torch.autocast("cuda", torch.float16):
    squares = Square.apply(layer(torch.randn(64, 128, device="cuda")))
squares.float().sum().backward()
outputs = {"squares": squares, "gradient": layer.weight.grad}
# Each has other strides or another alignment, which a dry run must get right.
outputs["whole"] = sum_rows(squares)
outputs["transposed"] = sum_rows(squares.t())
with torch.cuda.stream(side := torch.cuda.Stream()):
    side.wait_stream(torch.cuda.default_stream())
    outputs["unaligned"] = sum_rows(squares[:, 101:])
torch.cuda.synchronize()

save(outputs)
