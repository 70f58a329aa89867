"""A Triton kernel and a compiled graph on two devices, forward and from autograd's threads."""

import torch
import triton
import triton.language as tl


@triton.jit
def add(x, y, BY: tl.constexpr):
    tl.store(y + tl.arange(0, 64), tl.load(x + tl.arange(0, 64)) + BY)


def added(x, by):
    with torch.cuda.device(x.device):
        add[(by,)](x.contiguous(), y := torch.empty_like(x), by)
    return y


class Add(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: added(x, 1))
    backward = staticmethod(lambda ctx, gradient: added(gradient, 2))


for device in ("cuda:0", "cuda:1"):
    x = torch.ones(64, device=device, requires_grad=True)
    Add.apply(x).sum().backward()
    torch.compile(torch.sin)(x).sum().backward()
