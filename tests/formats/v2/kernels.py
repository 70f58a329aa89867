import triton
import triton.language as tl


@triton.autotune(
    [triton.Config({"BLOCK": n}) for n in (16, 32)], key=["n"], do_bench=lambda *_, **__: [1]
)
@triton.jit
def fill(x, n, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), n)


@triton.jit
def optional(x, bias):
    tl.store(x, 1 if bias is None else tl.load(bias))
