"""A pipelined GEMM in TileLang."""

import tilelang
import tilelang.language as T
import torch


@tilelang.jit(out_idx=[-1])
def matmul(m, n, k, rows=128, columns=128, depth=32):
    @T.prim_func
    def gemm(
        a: T.Tensor((m, k), "float16"),
        b: T.Tensor((k, n), "float16"),
        c: T.Tensor((m, n), "float16"),
    ):
        with T.Kernel(T.ceildiv(n, columns), T.ceildiv(m, rows), threads=128) as (x, y):
            left = T.alloc_shared((rows, depth), "float16")
            right = T.alloc_shared((depth, columns), "float16")
            total = T.alloc_fragment((rows, columns), "float32")
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, depth), num_stages=3):
                T.copy(a[y * rows, step * depth], left)
                T.copy(b[step * depth, x * columns], right)
                T.gemm(left, right, total)
            T.copy(total, c[y * rows, x * columns])

    return gemm


a = torch.ones(1024, 1024, device="cuda", dtype=torch.float16)
product = matmul(1024, 1024, 1024)(a, a)
