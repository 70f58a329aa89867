"""Trains a small network whose activation is a Triton kernel. It knows nothing of kbundle."""

import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({"BLOCK": block}) for block in (256, 1024)], key=["n"])
@triton.jit
def silu_forward(x, y, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, mask=offsets < n).to(tl.float32)
    tl.store(y + offsets, values * tl.sigmoid(values), mask=offsets < n)


@triton.jit
def silu_backward(x, dy, dx, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, mask=offsets < n).to(tl.float32)
    gate = tl.sigmoid(values)
    slope = gate * (1 + values * (1 - gate))
    tl.store(dx + offsets, tl.load(dy + offsets, mask=offsets < n) * slope, mask=offsets < n)


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        y, n = torch.empty_like(x), x.numel()
        silu_forward[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, n)
        return y

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        dx, n = torch.empty_like(x), x.numel()
        silu_backward[(triton.cdiv(n, 1024),)](x, dy.contiguous(), dx, n, BLOCK=1024)
        return dx


up, down = torch.nn.Linear(256, 1024).cuda(), torch.nn.Linear(1024, 256).cuda()
optimizer = torch.optim.AdamW([*up.parameters(), *down.parameters()])
for _ in range(3):
    batch = torch.randn(64, 256, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        loss = torch.nn.functional.mse_loss(down(Silu.apply(up(batch))), batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
