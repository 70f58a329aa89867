"""A CuTe DSL kernel of quack's, which has a shortcut, and one of the program's, which has none."""

import quack
import torch
from cutlass import cute
from cutlass.cute.runtime import from_dlpack


@cute.kernel
def fill_each(a: cute.Tensor):
    a[cute.arch.thread_idx()[0]] = 1.0


@cute.jit
def fill(a: cute.Tensor):
    fill_each(a).launch(grid=(1, 1, 1), block=(32, 1, 1))


x = torch.zeros(4, 32, device="cuda")
fill(from_dlpack(x[0]))
quack.rmsnorm(x)
