"""The first calls of programs that run nvcc: stock, and served on a new machine with no toolkit.

The tensors are real `cuda` ones over the dry run's C libraries, and every launch is dropped. So no
time is a GPU's. The stock runs have none of kbundle's hooks.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import zstandard

from benchmarks.report import Row, at_most, faster, seconds
from kbundle.bundle.reader import Bundle
from tests.extras.cuda_build import machine

_RECIPE = """
name = "app"
devices = ["h100"]
[capture]
host_code = true
[workloads.main]
run = ["python", "main.py"]
"""
_MAIN = """
import time, torch
torch.ones(4, device="cuda")
{}
began = time.perf_counter()
first_calls()
print(time.perf_counter() - began)
"""
_SAMPLER = """
from flashinfer.sampling import top_k_top_p_sampling_from_probs

def first_calls(probabilities=torch.ones(4, 1024, device="cuda")):
    top_k_top_p_sampling_from_probs(probabilities, 50, 0.9)
"""
_DEEP_GEMM = """
import deep_gemm

def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, device="cuda", dtype=dtype)

# The four linear layers of Llama 3 8B, at eight batch sizes.
calls = [
    (
        (empty(m, k, dtype=torch.float8_e4m3fn), empty(k // 128, m).T),
        (empty(n, k, dtype=torch.float8_e4m3fn), empty(n // 128, k // 128)),
        empty(m, n, dtype=torch.bfloat16),
    )
    for n, k in ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
    for m in (16, 32, 64, 128, 256, 512, 1024, 4096)
]

def first_calls():
    for arguments in calls:
        deep_gemm.fp8_gemm_nt(*arguments)
"""
_EXTENSION = '''
from torch.utils.cpp_extension import load_inline

SOURCE = """
__global__ void scale(float* x) { x[threadIdx.x] *= 2; }
torch::Tensor twice(torch::Tensor x) { scale<<<1, 4>>>(x.data_ptr<float>()); return x; }
"""

def first_calls(x=torch.ones(4, device="cuda")):
    load_inline("twice", "torch::Tensor twice(torch::Tensor);", SOURCE, functions="twice").twice(x)
'''
_KBUNDLE = sys.executable, "-m", "kbundle"
_ROUNDS = 5


class _Times(NamedTuple):
    calls: float
    process: float


class _App:
    def __init__(self, folder: Path, text: str) -> None:
        folder.mkdir()
        self._folder, self.bundle = folder, folder / "app.kbundle"
        self._cache = folder.with_name("cache")
        (folder / "main.py").write_text(_MAIN.format(text))
        (folder / "kbundle.toml").write_text(_RECIPE)

    def ship(self) -> float:
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        shutil.rmtree(self._cache, ignore_errors=True)
        variables = os.environ | self._empty_home() | {"PATH": path}
        return seconds(lambda: self._run([*_KBUNDLE, "ship"], variables))

    def stock(self) -> _Times:
        """The first call finds the libraries' caches cold, and leaves them warm."""
        own = {"HOME": str(self._folder / "stock"), "KBUNDLE_CACHE": str(self._cache)}
        variables = self._machine() | own
        return self._timed([], variables | machine.stock_toolkit(variables))

    def served(self) -> _Times:
        serve = *_KBUNDLE, "run", "app.kbundle", "--host-code", "--on-miss", "error", "--"
        return self._timed([*serve], self._machine() | self._empty_home() | {"KBUNDLE_NVCC": ""})

    def best_served(self) -> float:
        return min(self.served().calls for _ in range(_ROUNDS))

    def _machine(self) -> dict[str, str]:
        return machine.environment(self._folder / "machines", bare=True)

    def _empty_home(self) -> dict[str, str]:
        """Of kbundle's cache, only the machine's CUDA libraries stay, as a GPU's would."""
        for name in ("entries", "toolkits"):
            shutil.rmtree(self._cache / name, ignore_errors=True)
        return {
            "HOME": tempfile.mkdtemp(dir=self._folder.parent),
            "KBUNDLE_CACHE": str(self._cache),
        }

    def _timed(self, prefix: list[str], variables: dict[str, str]) -> _Times:
        began = time.perf_counter()
        said = self._run([*prefix, sys.executable, "main.py"], variables)
        return _Times(float(said.splitlines()[-1]), time.perf_counter() - began)

    def _run(self, command: list[str], variables: dict[str, str]) -> str:
        offline = variables | {"FLASHINFER_NO_DOWNLOAD": "1"}
        done = subprocess.run(
            command, cwd=self._folder, env=offline, capture_output=True, text=True
        )
        assert not done.returncode, done.stderr
        return done.stdout


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        yield from _sampler(_App(Path(scratch, "sampler"), _SAMPLER))
        yield from _deep_gemm(_App(Path(scratch, "gemm"), _DEEP_GEMM))
        yield from _extension(_App(Path(scratch, "extension"), _EXTENSION))


def _sampler(app: _App) -> Iterator[Row]:
    app.ship()
    what = "First call of FlashInfer's sampler, against stock with no cache"
    yield faster(what, app.stock().calls, app.best_served(), 300)


def _deep_gemm(app: _App) -> Iterator[Row]:
    shipping, cold = app.ship(), app.stock()
    artifacts = (item for build in Bundle(app.bundle).builds for item in build.artifacts)
    cubins = {bytes(item.data) for item in artifacts if item.kind == "cubin"}
    what = f"First calls of {len(cubins)} DeepGEMM kernels, against stock with no cache"
    yield faster(what, cold.calls, app.best_served(), 100)
    theirs = sum(len(zstandard.compress(cubin, 19)) for cubin in cubins)
    ours = app.bundle.stat().st_size
    sizes = f"{theirs:,}", f"{ours:,}", f"{theirs / ours:.1f}x smaller"
    yield Row(
        "Their bytes, against each cubin at zstd 19", *sizes, "2x smaller", theirs >= 2 * ours
    )
    yield at_most("A cold `ship` of them, against stock's first run", cold.process, shipping, 0.8)


def _extension(app: _App) -> Iterator[Row]:
    app.ship()
    cold = app.stock().calls
    # They take turns, so a busy spell slows both.
    rounds = [(app.stock().calls, app.served().calls) for _ in range(_ROUNDS)]
    warm, served = map(min, zip(*rounds, strict=True))
    what = "First call of a `load_inline` extension, against stock with no cache"
    yield faster(what, cold, served, 100)
    yield at_most("The same call, against stock with a warm cache", warm, served, 1)
