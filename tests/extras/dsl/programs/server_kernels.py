"""Each way in which vLLM and SGLang come by a traced kernel. A CUDA graph captures them too."""

import cutlass
import quack
import tilelang
import tilelang.language as T
import torch
from cutlass import cute
from flashinfer import norm
from flashinfer.jit.cute_dsl_core import build_and_load_cute_dsl_kernel


@cute.kernel
def bump_each(x: cute.Tensor):
    x[cute.arch.thread_idx()[0]] += 1.0


@cute.jit
def bump(x: cute.Tensor):
    bump_each(x).launch(grid=(1, 1, 1), block=(128, 1, 1))


def compile_bump():
    fake = cute.runtime.make_fake_compact_tensor(cutlass.Float32, (128,))
    return cute.compile(bump, fake, options="--enable-tvm-ffi")


@tilelang.jit
def clear(n):
    @T.prim_func
    def main(a: T.Tensor((n,), "float32")):
        with T.Kernel(1, threads=n):
            for i in T.Parallel(n):
                a[i] = 0

    return main


def step():
    norm.fused_add_rmsnorm(norm.rmsnorm(x, weight), x, weight)
    quack.rmsnorm(x, weight)
    from_disk(counts)
    clear(128)(counts)


x = torch.ones(4, 256, device="cuda", dtype=torch.bfloat16)
weight, counts = x[0].clone(), torch.ones(128, device="cuda")
from_disk = build_and_load_cute_dsl_kernel("counts", "bump", compile_bump)
step()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    step()
graph.replay()
