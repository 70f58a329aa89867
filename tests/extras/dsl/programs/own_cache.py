"""A library's own cache, which keeps each kernel as an object file. Only one of two is warm."""

import os

import cutlass
import torch
from cutlass import cute


@cute.kernel
def bump_each(x: cute.Tensor, step: cutlass.Constexpr):
    x[cute.arch.thread_idx()[0]] += step


@cute.jit
def bump(x: cute.Tensor, step: cutlass.Constexpr):
    bump_each(x, step).launch(grid=(1, 1, 1), block=(64, 1, 1))


for path, step in (("kept/warm.o", 1.0), ("cold.o", 2.0)):
    if not os.path.exists(path):
        fake = cute.runtime.make_fake_compact_tensor(cutlass.Float32, (64,))
        cute.compile(bump, fake, step, options="--enable-tvm-ffi").export_to_c(path, "bump")
    cute.runtime.load_module(path, enable_tvm_ffi=True).bump(torch.ones(64, device="cuda"))
