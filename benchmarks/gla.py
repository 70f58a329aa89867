"""The program that `benchmarks.capture` ships and times."""

import gc
import json
import sys
import timeit
from functools import partial
from statistics import fmean
from typing import Any
from unittest import mock

import torch
import triton
from triton.runtime.jit import KernelInterface

from benchmarks.report import seconds


def step() -> None:
    from fla.ops.gla import chunk_gla

    q, k, v, g = (
        torch.empty(2, 2048, 4, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for _ in range(4)
    )
    output, _ = chunk_gla(q, k, v, g)
    output.backward(torch.empty_like(output))


def measure(*, every_config: bool) -> dict[str, float]:
    import fla.ops.gla  # noqa: F401

    autotuners = [x for x in gc.get_objects() if issubclass(type(x), triton.runtime.Autotuner)]
    configs = [autotuner.configs for autotuner in autotuners]
    for autotuner in autotuners:
        autotuner.configs = autotuner.configs[:1]
    # A step that launches nothing takes what torch imports on first use out of the timing.
    launches: list[Any] = []

    def noting(kernel: Any, grid: Any) -> Any:
        return lambda *args, **named: launches.append((kernel, grid, args, named))

    with mock.patch.object(KernelInterface, "__getitem__", noting):
        step()
    for autotuner, own in zip(autotuners, configs, strict=True) if every_config else ():
        autotuner.configs = own
        autotuner._do_bench = lambda call, quantiles: [call() or 1.0] * len(quantiles)
    gc.collect()
    first = seconds(step)

    calls = [partial(kernel[grid], *args, **named) for kernel, grid, args, named in launches]
    bare: list[Any] = []
    with mock.patch.object(triton.JITFunction, "run", lambda *a, **k: bare.append((a, k))):
        for call in calls:
            call()
    calls += [partial(triton.JITFunction.run, *args, **named) for args, named in bare]
    rounds = [[timeit.timeit(call, number=50) / 50 for call in calls] for _ in range(150)]
    each = [min(times) for times in zip(*rounds, strict=True)]
    return {"first": first, "wrapped": fmean(each[: len(bare)]), "bare": fmean(each[len(bare) :])}


if __name__ == "__main__":
    if sys.argv[1] == "step":
        step()
    else:
        print(json.dumps(measure(every_config="--every-config" in sys.argv)))
