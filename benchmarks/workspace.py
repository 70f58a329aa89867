"""A scratch project with a cache of its own, driven through the real command."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

LLM = Path(__file__).parent.parent / "recipes" / "llm"
RMSNORM = """
[kernels.rmsnorm]
source = "norm.cu"
entry = "rmsnorm<{T}, {THREADS}, {ITEMS}>"
args = ["x", "w", "y", "rows", "cols", "eps"]
params = { T = ["float", "__half", "__nv_bfloat16"] }
infer = { T = "ctype(x)" }
tune = { THREADS = [256, 64, 128, 512, 1024], ITEMS = [4, 1, 2, 8, 16] }
tune_by = ["pow2(cols)"]
where = ["cols <= THREADS * ITEMS"]
grid = ["rows"]
block = ["THREADS"]
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int
    cpu_seconds: float


@dataclass(frozen=True)
class Workspace:
    folder: Path

    def recipe(self, tables: str) -> None:
        top = 'name = "bench"\ntargets = ["sm_90"]\n[compile]\ninclude = ["include"]\n'
        (self.folder / "kbundle.toml").write_text(top + tables)

    def kbundle(self, *words: str) -> Cost:
        return self.python("-m", "kbundle", *words)

    def python(self, *words: str, env: dict[str, str] | None = None) -> Cost:
        """The peak memory is that of the largest process, children included."""
        env = {**os.environ, "KBUNDLE_CACHE": str(self.folder.parent / "cache"), **(env or {})}
        with tempfile.TemporaryFile("w+") as log:
            began = time.perf_counter()
            process = subprocess.Popen(
                [sys.executable, *words], cwd=self.folder, env=env, stdout=log, stderr=log
            )
            _, process.returncode, usage = os.wait4(process.pid, 0)
            elapsed = time.perf_counter() - began
            if process.returncode:
                log.seek(0)
                raise RuntimeError(f"{' '.join(words)} failed:\n{log.read()}")
        return Cost(elapsed, usage.ru_maxrss * 1024, usage.ru_utime + usage.ru_stime)


@contextmanager
def workspace() -> Iterator[Workspace]:
    """A copy of recipes/llm, with a cold cache."""
    with tempfile.TemporaryDirectory() as scratch:
        made = shutil.ignore_patterns("kbundle-out", "*.kbundle", "tuning.json")
        yield Workspace(Path(shutil.copytree(LLM, Path(scratch, "project"), ignore=made)))
