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

import kbundle
from benchmarks.report import seconds
from tests.extras.capture.scenarios import start
from tests.extras.tensors import tensor_over
from tests.runtime.probes import use_gpu


def step() -> None:
    from fla.ops.gla import chunk_gla

    q, k, v, g = (
        torch.empty(2, 2048, 4, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for _ in range(4)
    )
    output, _ = chunk_gla(q, k, v, g)
    output.backward(torch.empty_like(output))


def measure(*, every_config: bool) -> dict[str, float]:
    use_gpu()
    with mock.patch.object(torch.cuda, "_lazy_init"):
        real = {
            dtype: tensor_over(kbundle.empty(64, dtype), dtype, lambda whole: whole)
            for dtype in (torch.bfloat16, torch.float32)
        }
    start(zeros=True, imitate=True)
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

    def passed(value: Any) -> Any:
        return real[value.dtype] if isinstance(value, torch.Tensor) else value

    calls = [
        partial(kernel[grid], *map(passed, args), **{n: passed(v) for n, v in named.items()})
        for kernel, grid, args, named in launches
    ]
    bare: list[Any] = []
    with mock.patch.object(triton.JITFunction, "run", lambda *a, **k: bare.append((a, k))):
        for call in calls:
            call()
    calls += [partial(triton.JITFunction.run, *args, **named) for args, named in bare]
    driver = triton.runtime.driver.active
    driver.get_current_device, driver.get_current_stream = int, {0: 0}.__getitem__
    # The dry run answers these in Python, which production does not pay for.
    del torch.Tensor.data_ptr, torch.Tensor.is_cuda, torch.Tensor.device
    with torch._C.DisableTorchFunction():
        rounds = [[timeit.timeit(call, number=50) / 50 for call in calls] for _ in range(150)]
    each = [min(times) for times in zip(*rounds, strict=True)]
    return {"first": first, "wrapped": fmean(each[: len(bare)]), "bare": fmean(each[len(bare) :])}


if __name__ == "__main__":
    if sys.argv[1] == "step":
        step()
    else:
        print(json.dumps(measure(every_config="--every-config" in sys.argv)))
