"""Has Inductor choose against a clock that favours no default, and writes the last launches."""

import json
import os
import zlib

import torch
from torch._inductor.runtime.benchmarking import benchmarker

from kbundle.binaries.cubin import Cubin
from tests.double import Double


def clock(fn, fn_args=(), fn_kwargs=None, **_):
    """Padding halves a time, and any Triton kernel beats cuBLAS, by a margin of its own."""
    assert os.environ["CLOCK"] == "on", "something is timed"
    if (name := getattr(fn, "__name__", "")).endswith("bench_fn"):
        return 0.5 if name == "pad_bench_fn" else 1.0
    double = Double.attach()
    before = len(double.launches)
    fn(*fn_args or (), **fn_kwargs or {})
    shapes = [(launch.grid, launch.block, launch.shared) for launch in double.launches[before:]]
    if not shapes:
        return 0.0 if "codegen" in (getattr(fn, "__module__", None) or "") else 1.0
    return 0.3 + zlib.crc32(repr(shapes[-1]).encode()) % 100 / 1000


def model(x, w):
    return (x @ w).relu()


if "CLOCK" in os.environ:
    benchmarker.benchmark = benchmarker.benchmark_gpu = clock
torch._inductor.config.test_configs.max_mm_configs = 3
x, w = (
    torch.ones(n, m, device="cuda", dtype=torch.float16) for n, m in [(2048, 2047), (2047, 2048)]
)
compiled = torch.compile(
    model, options={"max_autotune_gemm": True, "coordinate_descent_tuning": True}
)
compiled(x, w)
if "CLOCK" in os.environ:
    before = len((double := Double.attach()).launches)
    compiled(x, w)
    last = [
        [
            one.function,
            Cubin(one.cubin).function(one.function, ()).code,
            one.grid,
            one.block,
            len(one.arguments),
        ]
        for one in double.launches[before:]
    ]
    with open("last.json", "w") as file:
        json.dump(last, file)
