"""An autotuner whose configs take 16, 1 and 4 units of time. Each launch adds one to `count`."""

from pathlib import Path

import torch
import triton
import triton.language as tl

CONFIGS = [triton.Config({"STEPS": steps}) for steps in (800_000, 50_000, 200_000)]


@triton.autotune(CONFIGS, key=[], restore_value=["count"])
@triton.jit
def spin(x, count, STEPS: tl.constexpr):
    value = tl.load(x)
    for _ in range(STEPS):
        value = value * value + 0.125
    tl.store(x, value)
    tl.store(count, tl.load(count) + 1)


x, count = torch.zeros(1, device="cuda"), torch.zeros(1, device="cuda", dtype=torch.int32)
spin[(1,)](x, count)
Path("count").write_text(str(count.item()))
