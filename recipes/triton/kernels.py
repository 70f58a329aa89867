"""Ordinary Triton. Nothing here knows of kbundle."""

import triton
import triton.language as tl
from activations import silu


@triton.autotune(
    configs=[
        triton.Config({"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 32}, num_warps=4, num_stages=3),
        triton.Config({"BLOCK_M": 128, "BLOCK_N": 64, "BLOCK_K": 64}, num_warps=8, num_stages=3),
    ],
    key=["m", "n", "k"],
)
@triton.jit
def matmul(
    a,
    b,
    c,
    m,
    n,
    k,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """c = activation(a @ b), all row-major."""
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, k, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        left = tl.load(a + rows * k + inner[None, :], (rows < m) & (inner[None, :] < k), 0.0)
        right = tl.load(b + inner[:, None] * n + cols, (inner[:, None] < k) & (cols < n), 0.0)
        total = tl.dot(left, right, total)
    if ACTIVATION == "silu":
        total = silu(total)
    tl.store(c + rows * n + cols, total.to(tl.float16), (rows < m) & (cols < n))


@triton.jit
def softmax(x, y, cols, BLOCK: tl.constexpr):
    """One program for each row."""
    col = tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * cols + col
    row = tl.load(x + offsets, col < cols, -float("inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row))
    tl.store(y + offsets, weights / tl.sum(weights), col < cols)
