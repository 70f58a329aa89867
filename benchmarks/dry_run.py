"""What a replay costs over the stand-in libraries. It needs the CUDA build of torch."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.report import Row, at_most
from tests.project import ROOT

_RECIPE = """
devices = ["h100"]
[capture]
untuned = "first"
[workloads]
llama = {{ run = ["python", "{root}/tests/extras/capture/llama.py"], readback = "zeros" }}
gla = {{ run = ["python", "{root}/tests/extras/capture/gla.py"] }}
8b = {{ run = ["python", "{large}"], readback = "zeros" }}
70b = {{ run = ["torchrun", "--nproc-per-node", "8", "{large}"], readback = "zeros", gpus = 8 }}
"""


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        large = Path(__file__).with_name("large_llama.py")
        (folder / "kbundle.toml").write_text(_RECIPE.format(root=ROOT, large=large))
        # The same kernels, in a cache that cannot hold the libraries, so that CUDA is imitated.
        (folder / "cache/entries").mkdir(parents=True)
        (folder / "imitating").mkdir()
        (folder / "imitating/entries").symlink_to(folder / "cache/entries")
        (folder / "imitating/dry-run").touch()

        def replay(workload: str, cache: str = "cache") -> subprocess.Popen[bytes]:
            command = [sys.executable, "-m", "kbundle", "replay", "--json", "--workload", workload]
            env = os.environ | {"KBUNDLE_CACHE": str(folder / cache)}
            quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            return subprocess.Popen(command, cwd=folder, env=env, **quiet)

        for workload, what in {"llama": "the Llama", "gla": "`chunk_gla`"}.items():
            _cpu_seconds(replay(workload))
            rounds = [
                [_cpu_seconds(replay(workload, "imitating"), True), _cpu_seconds(replay(workload))]
                for _ in range(3)
            ]
            times = map(min, zip(*rounds, strict=True))
            yield at_most(f"CPU time to replay {what}, against the imitation", *times, 1)
        for workload, what, most in (("8b", "an 8B model", 4), ("70b", "70B on eight ranks", 12)):
            peak = _peak_bytes(replay(workload)) / 1e9
            target = f"under {most} GB"
            yield Row(f"Memory to replay {what}", "", f"{peak:.1f} GB", "", target, peak < most)


def _cpu_seconds(process: subprocess.Popen[bytes], imitating: bool = False) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    _finish(process, imitating)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def _peak_bytes(process: subprocess.Popen[bytes]) -> int:
    """Of all its processes together, with the pages that they share counted once."""
    top, peak = psutil.Process(process.pid), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            members = top, *top.children(recursive=True)
            peak = max(peak, sum(member.memory_full_info().pss for member in members))
        time.sleep(1)
    _finish(process, False)
    return peak


def _finish(process: subprocess.Popen[bytes], imitating: bool) -> None:
    report = process.communicate()[0].decode()
    if process.returncode or ("imitated CUDA" in report) != imitating:
        raise RuntimeError(f"{process.args} failed, or had the wrong dry run: {report}")
