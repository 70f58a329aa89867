"""A TileLang kernel, which has a shortcut."""

import tilelang
import tilelang.language as T
import torch


@tilelang.jit(out_idx=[-1])
def shift(n):
    @T.prim_func
    def main(a: T.Tensor((n,), "float32"), b: T.Tensor((n,), "float32")):
        with T.Kernel(1, threads=n):
            for i in T.Parallel(n):
                b[i] = a[i] + 1.0

    return main


shift(32)(torch.ones(32, device="cuda"))
