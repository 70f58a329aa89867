"""quack's autotuner and TileLang's. On the double, 64 threads are fastest, and never first."""

import os

import cutlass
import tilelang
import tilelang.language as T
import torch
from cutlass import cute
from cutlass.cute.runtime import from_dlpack
from quack.autotuner import AutotuneConfig, autotune
from quack.cache import jit_cache

THREADS = 32, 64, 128


@cute.kernel
def fill_each(out: cute.Tensor, value: cutlass.Constexpr):
    out[cute.arch.thread_idx()[0]] = cutlass.Float32(value)


@cute.jit
def fill(out: cute.Tensor, threads: cutlass.Constexpr, value: cutlass.Constexpr):
    fill_each(out, value * threads).launch(grid=(1, 1, 1), block=(threads, 1, 1))


@jit_cache
def compiled(threads, value):
    return cute.compile(fill, from_dlpack(x), threads, value, options="--enable-tvm-ffi")


@autotune([AutotuneConfig(threads=n) for n in THREADS], do_bench=lambda run, **_: [run() or 1] * 3)
def tuned_fill(out, value, threads):
    compiled(threads, value)(out)
    if clock:
        calls.launch(clock, block=(threads, 1, 1))


@tilelang.autotune(configs=[{"threads": n} for n in THREADS])
@tilelang.jit(out_idx=[-1])
def double(n, threads=32):
    @T.prim_func
    def main(a: T.Tensor((n,), "float32"), b: T.Tensor((n,), "float32")):
        with T.Kernel(n // 128, threads=threads) as block:
            for i in T.Parallel(128):
                b[block * 128 + i] = a[block * 128 + i] * 2

    return main


x, clock = torch.ones(256, device="cuda"), None
if "CLOCK" in os.environ:
    from tests.double import Double, calls

    calls.use_device()
    clock = calls.function(calls.ok(calls.load(calls.cubin())))
    Double.attach().on_launch = lambda launch: 10 if launch.block[0] == 64 else 20
# The key does not tell these two apart.
tuned_fill(x, 1)
tuned_fill(x, 2)
kernel = double(256)
kernel(x)
print("chose", tuned_fill.best_config.kwargs["threads"], kernel.config["threads"])
