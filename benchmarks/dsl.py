"""The first calls of CuTe DSL and TileLang programs: stock, and served with their host code.

The tensors are real `cuda` ones over the dry run's C libraries, and every launch is dropped. So no
time is a GPU's. The stock runs have none of kbundle's hooks.
"""

import importlib
import json
import os
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.report import Row, faster, seconds

_ROOT = Path(__file__).parents[1]
_RECIPE = """
name = "app"
devices = ["h100"]
[capture]
host_code = true
[workloads.main]
run = ["python", "main.py"]
"""
_CACHES = "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", "QUACK_CACHE_DIR", "TILELANG_CACHE_DIR"
_IMPORTS = "cutlass.cute", "flash_attn.cute", "quack.gemm_interface", "tilelang.language"


class _Case(NamedTuple):
    title: str
    program: str
    less: str = ""
    """A line of it that is left out."""


_CASES = (
    _Case("FlashAttention 4", "flash-attention"),
    _Case("quack's three operators", "quack", "gemm(x.detach(), x.detach().T)"),
    _Case("A TileLang GEMM", "tilelang"),
)


def run() -> Iterator[Row]:
    for case in _CASES:
        with tempfile.TemporaryDirectory() as scratch:
            yield from _measure(case, Path(scratch))


def _measure(case: _Case, folder: Path) -> Iterator[Row]:
    from tests.extras.cuda_build import machine

    def timed(*prefix: str, cache: str, **own: str) -> float:
        variables = machine.environment(folder / "machines", bare=True)
        variables |= dict.fromkeys(_CACHES, str(folder / cache)) | own
        command = [*prefix, sys.executable, "-m", "benchmarks.dsl"]
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        assert not done.returncode, done.stderr
        return float(json.loads(done.stdout.splitlines()[-1]))

    text = (_ROOT / "gallery" / case.program / "main.py").read_text()
    (folder / "main.py").write_text(text.replace(case.less, ""))
    (folder / "kbundle.toml").write_text(_RECIPE)
    kbundle = sys.executable, "-m", "kbundle"
    own = os.environ | {"KBUNDLE_CACHE": str(folder / "kbundle")}
    subprocess.run([*kbundle, "ship"], cwd=folder, env=own, capture_output=True, check=True)
    serve = *kbundle, "run", "app.kbundle", "--host-code", "--on-miss", "error", "--"
    served = min(timed(*serve, cache="unused") for _ in range(3))
    cold = timed(cache="cache")
    yield faster(f"{case.title}, against stock with no cache", cold, served, 20)
    if case.program != "tilelang":
        # A variable that the shortcuts were not made under leaves the key after tracing.
        traced = timed(*serve, cache="unused", QUACK_BENCHMARK="1")
        yield faster("The same kernels, traced as any other CuTe DSL kernel is", cold, traced, 2)
    if case.program == "flash-attention":
        timed(cache="cache", FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED="1")
    theirs = sum(path.stat().st_size for path in (folder / "cache").rglob("*") if path.is_file())
    ours = (folder / "app.kbundle").stat().st_size
    sizes = f"{theirs:,}", f"{ours:,}", f"{theirs / ours:.1f}x smaller"
    yield Row("Bytes, against the library's cache", *sizes, "4x smaller", theirs >= 4 * ours)


if __name__ == "__main__":
    import torch

    for module in filter(lambda name: name.split(".")[0] in Path("main.py").read_text(), _IMPORTS):
        importlib.import_module(module)
    # torch imports and starts more at its first use, on both sides.
    importlib.import_module("torch._dynamo")
    torch.ones(4, device="cuda", requires_grad=True).sum().backward()
    print(json.dumps(seconds(lambda: runpy.run_path("main.py", run_name="__main__"))))
