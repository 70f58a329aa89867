"""A user's Triton program, shipped and then run over the driver double."""

import os
import pickle
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tests import double
from tests.project import ROOT, Project

PCIE = replace(double.H100, name="NVIDIA H100 PCIe", sm_count=114)
GPUS = {
    "h100": double.H100,
    "h100-pcie": PCIE,
    "a100": double.A100,
    "l4": double.L4,
    "b200": double.B200,
}
NO_TOOLS = {
    "CC": "/nonexistent/cc",
    "PATH": "/nonexistent",
    "HOME": "/proc/nonexistent",
    "TRITON_CACHE_DIR": "/proc/nonexistent",
    "TMPDIR": "/proc/nonexistent",
}
"""No C compiler, no cache and no disk."""
BUFFERS = """
import itertools
import triton.language as tl

_addresses = itertools.count(1 << 60, 1 << 20)


class Buffer:
    def __init__(self, dtype=tl.float32, offset=0, shape=(64, 64)):
        self.dtype, self.shape, self.address = dtype, shape, next(_addresses) + offset

    def data_ptr(self):
        return self.address

    def zero_(self):
        pass
"""
"""Device memory for programs that have no torch."""


class Run(NamedTuple):
    launches: list[Any]
    result: Any
    stderr: str

    def names(self):
        return [launch[0] for launch in self.launches]


class Program(Project):
    def capture(self, files, *, table="", devices=("h100",), workload="", script="main.py"):
        recipe = f"""
            name = "app"
            devices = {list(devices)}
            [workloads.main]
            run = ["python", "{script}"]
            {workload}
            [capture]
            {table}
        """
        self.script = script
        return self.write({"kbundle.toml": recipe, "buffers.py": BUFFERS, **files})

    def stock(self, *words, device="h100", **env):
        return self._watch([], words, device, {**_stock_settings(), **env})

    def served(self, *words, on_miss="error", device="h100", status=0, flags=(), **env):
        """With no tools at all, unless Triton may compile."""
        tools = NO_TOOLS if on_miss == "error" else _stock_settings()
        prefix = [sys.executable, "-m", "kbundle", "run", "app.kbundle", "--on-miss", on_miss]
        return self._watch([*prefix, *flags, "--"], words, device, {**tools, **env}, status)

    def _watch(self, prefix, words, device, env, status=0):
        output, of_torch = self / "launches.pickle", self / "launches.pickle.torch"
        output.unlink(missing_ok=True)
        of_torch.unlink(missing_ok=True)
        watched = [sys.executable, "-B", "-m", "tests.extras.capture.watched", output, self.script]
        own = {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
        done = subprocess.run(
            [*prefix, *watched, *map(str, words)],
            cwd=self.folder,
            env={
                **os.environ,
                **double.environment([GPUS[name] for name in device.split()]),
                **own,
                **env,
            },
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stderr
        launches, result = pickle.loads(output.read_bytes()) if status == 0 else ([], None)
        if status == 0 and of_torch.exists():
            launches = pickle.loads(of_torch.read_bytes())
        return Run(launches, result, done.stderr)


def _stock_settings():
    """Given line tables, ptxas now and then makes other machine code of the same PTX."""
    cache = Path(os.environ["KBUNDLE_CACHE"]).with_name("stock-triton")
    return {"TRITON_CACHE_DIR": str(cache), "TRITON_DISABLE_LINE_INFO": "1"}


def script(*parts):
    return "import triton\nimport triton.language as tl\nfrom buffers import Buffer\n" + "".join(
        map(textwrap.dedent, parts)
    )
