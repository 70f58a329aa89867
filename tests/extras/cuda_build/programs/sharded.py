"""FSDP2 over tensor parallelism, with a Triton kernel in the forward and the backward pass."""

import os

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


@triton.jit
def copy(x, y, WIDTH: tl.constexpr, BACKWARD: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(y + at, tl.load(x + at) * (2 if BACKWARD else 3))


def launched(x, backward):
    copy[(len(x),)](x.contiguous(), y := torch.empty_like(x), x.shape[-1], backward)
    return y


class Copy(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: launched(x, False))
    backward = staticmethod(lambda ctx, gradient: launched(gradient, True))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(512, 2048), nn.Linear(2048, 512)

    def forward(self, x):
        return self.down(Copy.apply(self.up(x)))


torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
for shape in ((2, 1), (1, 2)):
    mesh = dist.device_mesh.init_device_mesh("cuda", shape, mesh_dim_names=("data", "tensor"))
    model = Mlp().cuda()
    parallelize_module(model, mesh["tensor"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    fully_shard(model, mesh=mesh["data"])
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        model(torch.randn(8, 512, device="cuda")).sum().backward()
        optimizer.step()
dist.destroy_process_group()
