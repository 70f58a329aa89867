"""The memory that a replay of a large model takes. It needs the CUDA build of torch."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.report import Row

_RECIPE = """
devices = ["h100"]
[capture]
untuned = "first"
[workloads]
8b = {{ run = ["python", "{large}"], readback = "zeros" }}
70b = {{ run = ["torchrun", "--nproc-per-node", "8", "{large}"], readback = "zeros", gpus = 8 }}
"""


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        large = Path(__file__).with_name("large_llama.py")
        (folder / "kbundle.toml").write_text(_RECIPE.format(large=large))

        def replay(workload: str) -> subprocess.Popen[bytes]:
            command = [sys.executable, "-m", "kbundle", "replay", "--json", "--workload", workload]
            env = os.environ | {"KBUNDLE_CACHE": str(folder / "cache")}
            quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            return subprocess.Popen(command, cwd=folder, env=env, **quiet)

        for workload, what, most in (("8b", "an 8B model", 4), ("70b", "70B on eight ranks", 12)):
            peak = _peak_bytes(replay(workload)) / 1e9
            target = f"under {most} GB"
            yield Row(f"Memory to replay {what}", "", f"{peak:.1f} GB", "", target, peak < most)


def _peak_bytes(process: subprocess.Popen[bytes]) -> int:
    """Of all its processes together, with the pages that they share counted once."""
    top, peak = psutil.Process(process.pid), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            members = top, *top.children(recursive=True)
            peak = max(peak, sum(member.memory_full_info().pss for member in members))
        time.sleep(1)
    report = process.communicate()[0].decode()
    if process.returncode:
        raise RuntimeError(f"{process.args} failed: {report}")
    return peak
