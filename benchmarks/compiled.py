"""A training step of a four-layer GPT under torch.compile: stock, and served with its graphs.

The tensors are real `cuda` ones over the dry run's C libraries, which drop every launch. So no
time is a GPU's. The stock runs have none of kbundle's hooks. The bundle is built under `CI=true`,
and is served without it.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import zstandard

from benchmarks.report import Row, at_most, faster

_RECIPE = """
name = "gpt"
devices = ["h100"]
[capture]
untuned = "first"
host_code = true
[workloads.main]
run = ["python", "-m", "benchmarks.compiled", "train"]
env = { CI = "true" }
"""
_PROGRAM = [sys.executable, "-m", "benchmarks.compiled"]


def run() -> Iterator[Row]:
    from tests.extras.cuda_build import machine

    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch)).joinpath("kbundle.toml").write_text(_RECIPE)
        own = {"KBUNDLE_CACHE": str(folder / "cache"), "TRITON_DEFAULT_FP_FUSION": "1"}

        def fresh() -> dict[str, str]:
            return machine.environment(folder / "machines", bare=True) | own | {"CI": ""}

        def timed(variables: dict[str, str], *command: str) -> Any:
            began, used = time.perf_counter(), _children()
            done = subprocess.run(command, cwd=folder, env=variables, capture_output=True)
            assert not done.returncode, done.stderr.decode()
            whole = {"whole": time.perf_counter() - began, "whole cpu": _children() - used}
            return json.loads(done.stdout) | whole

        kbundle, cached = [sys.executable, "-m", "kbundle"], fresh()
        plain = os.environ | own | {"PYTHONPATH": str(Path(__file__).parents[1])}
        # The stand-in libraries are built once on a machine, and are part of neither side.
        timed(fresh(), sys.executable, "-c", "import torch; print({})")
        ship = timed(plain, *kbundle, "ship", "--json")
        cold = timed(cached, *_PROGRAM, "save")
        serve = [*kbundle, "run", "gpt.kbundle", "--on-miss", "error", "--host-code", "--"]
        pairs = [
            (timed(cached, *_PROGRAM, "time"), timed(fresh(), *serve, *_PROGRAM, "time"))
            for _ in range(3)
        ]
        warm, served = (
            {k: min(r[k] for r in runs) for k in runs[0]} for runs in zip(*pairs, strict=True)
        )
        ours = (folder / "gpt.kbundle").stat().st_size
        theirs = len(zstandard.compress((folder / "artifacts").read_bytes(), 19))
        own["OWN_OPERATOR"] = plain["OWN_OPERATOR"] = "1"
        timed(plain, *kbundle, "ship", "--json")
        stock = timed(fresh(), *_PROGRAM, "train")["first"]
        stepped = min(timed(fresh(), *serve, *_PROGRAM, "train")["first"] for _ in range(3))
    for unit, name in (("first", "The first step"), ("first cpu", "Its CPU time")):
        yield faster(f"{name}, against stock with no cache", cold[unit], served[unit], 10)
        yield faster(f"{name}, against stock with its cache warm", warm[unit], served[unit], 1)
    yield faster("The first step, with an operator whose backward is Python", stock, stepped, 3)
    yield at_most("Of the first step, Dynamo's own time", warm["dynamo"], served["dynamo"], None)
    sizes = f"{theirs:,}", f"{ours:,}", f"{theirs / ours:.2f}x smaller"
    yield Row("Bytes, against torch's artifacts at zstd 19", *sizes, "smaller", ours < theirs)
    yield at_most("Host time of a later step", warm["later"], served["later"], 1)
    yield at_most("A cold `ship`, against stock's first run", cold["whole"], ship["whole"], 1.5)
    yield at_most("Their CPU time", cold["whole cpu"], ship["whole cpu"], None)


def _children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _cpu() -> float:
    """Of this process and its compile workers, running or not."""
    import psutil

    family = psutil.Process(), *psutil.Process().children(recursive=True)
    return sum(sum(process.cpu_times()[:4]) for process in family)


def _give_an_operator(model: Any) -> None:
    """Tracing runs its backward formula, so only Inductor's entries ship."""
    import torch

    @torch.library.custom_op("own::halved", mutates_args=())
    def halved(x: torch.Tensor) -> torch.Tensor:
        return x / 2

    halved.register_fake(lambda x: torch.empty_like(x))
    halved.register_autograd(lambda context, gradient: gradient / 2)
    forward = model.forward
    model.forward = lambda *args: halved(forward(*args))


def _train(mode: str) -> dict[str, float]:
    import torch
    import torch._inductor.compile_fx
    from torch._dynamo.utils import compilation_time_metrics as spent

    from tests.extras.cuda_build.programs.gpt import GPT, LENGTH, VOCABULARY

    gpt = GPT(layers=4).cuda()
    if "OWN_OPERATOR" in os.environ:
        _give_an_operator(gpt)
    model = torch.compile(gpt)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    tokens, targets = (torch.randint(VOCABULARY, (8, LENGTH)).cuda() for _ in range(2))

    def step() -> float:
        began = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - began

    used, first = _cpu(), step()
    times = {"first": first, "first cpu": _cpu() - used}
    frames, backend = spent["_compile.compile_inner"], spent["OutputGraph.call_user_compiler"]
    if mode == "save":
        Path("artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])
    later = min(step() for _ in range(300 if mode == "time" else 1))
    return times | {"later": later, "dynamo": sum(frames) - sum(backend)}


if __name__ == "__main__":
    print(json.dumps(_train(sys.argv[1])))
