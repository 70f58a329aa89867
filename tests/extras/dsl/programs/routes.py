"""One CuTe DSL kernel by each route to it, and one more that is never launched."""

import os
import sys

import cutlass
import helper
import torch
from cutlass import cute
from cutlass.cute.runtime import from_dlpack

OFFSET = float(os.environ.get("OFFSET", 1))


@cute.kernel
def scale_each(a: cute.Tensor, b: cute.Tensor, factor: cutlass.Float32):
    n, _, _ = cute.arch.thread_idx()
    b[n] = helper.shaped(a[n]) * factor + OFFSET * cute.arch.block_dim()[0]


@cute.jit
def scale(a: cute.Tensor, b: cute.Tensor, factor: cutlass.Float32, threads: cutlass.Constexpr):
    scale_each(a, b, factor).launch(grid=(1, 1, 1), block=(threads, 1, 1))


a = torch.ones(32, device="cuda")
called, compiled, foreign = outputs = [torch.zeros(32).cuda() for _ in range(3)]
scale(from_dlpack(a), from_dlpack(called), float(os.getpid()), 32)
tensors = from_dlpack(a), from_dlpack(compiled)
cute.compile(scale, *tensors, 2.0, 16)(*tensors, 3.0)
cute.compile(scale, *tensors, 2.0, 8, options="--enable-tvm-ffi")(a, foreign, 3.0)
idle = cute.compile(scale, *tensors, 2.0, 4)
if "idle" in sys.argv:
    idle(*tensors, 3.0)
if "read" in sys.argv:
    for output in outputs:
        try:
            output.tolist()
        except Exception as error:
            print(type(error).__name__)
torch.cuda.jiterator._create_jit_fn("template <typename T> T twice(T x) { return x + x; }")(a)
