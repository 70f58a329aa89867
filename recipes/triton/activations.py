"""A helper in a file of its own. Editing it recompiles the kernels that import it."""

import triton
import triton.language as tl


@triton.jit
def silu(x):
    return x * tl.sigmoid(x)
