"""A TileLang kernel with a header of its own, and one more that is never launched."""

import os

import tilelang
import tilelang.language as T
import torch

OFFSET = float(os.environ.get("OFFSET", 1))
PRELUDE = '#include "outer.h"  // A remark.\n'


@tilelang.jit(out_idx=[-1], compile_flags=[f"-I{os.path.abspath('include')}"])
def shift(n):
    @T.prim_func
    def main(a: T.Tensor((n,), "float32"), b: T.Tensor((n,), "float32")):
        with T.Kernel(n // 128, threads=128, prelude=PRELUDE) as block:
            for i in T.Parallel(128):
                b[block * 128 + i] = T.call_extern("float32", "shaped", a[block * 128 + i]) + OFFSET

    return main


out = shift(256)(torch.ones(256, device="cuda"))
idle = shift(512)
