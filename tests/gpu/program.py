"""Runs one of `programs` through kbundle as a user does, in processes of its own."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from kbundle.model.devices import Profile
from tests.gpu.processes import stop

PROGRAMS = Path(__file__).with_name("programs")
RECIPE = """\
name = "app"
[[devices]]
name = "{card.name}"
capability = "{capability}"
sm_count = {card.sm_count}
max_shared = {card.max_shared}
[capture]
{capture}
[workloads.main]
run = ["python", "main.py"]
"""
_CACHES = "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR"


@dataclass
class Run:
    """What a program left behind."""

    outputs: dict[str, np.ndarray]
    facts: dict[str, int]
    """What the program counted."""
    compiled: list[str]
    """The cubins and objects in its caches."""
    logged: list[dict]
    """The lines of its miss log."""


@dataclass
class Program:
    name: str
    folder: Path
    card: Profile
    limit: float
    """The seconds that one command may take."""
    capture: str = ""
    """The lines of the recipe's `[capture]`."""
    stock_variables: dict[str, str] = field(default_factory=dict)
    """What the program needs in its environment to run without kbundle."""

    def run(self, step, *words, **variables):
        """Run Python in the step's own copy of the project, which has its own JIT caches."""
        if not (folder := self.folder / step).exists():
            folder.mkdir(parents=True)
            shutil.copy(PROGRAMS / f"{self.name}.py", folder / "main.py")
            shutil.copy(PROGRAMS / "saving.py", folder)
            fields = {"card": self.card, "capability": self.card.sm / 10, "capture": self.capture}
            (folder / "kbundle.toml").write_text(RECIPE.format(**fields))
        variables |= {name: str(folder / "caches" / name.lower()) for name in _CACHES}
        command, output, log = [sys.executable, *map(str, words)], folder / "out", folder / "log"
        # Files, since a pipe stays open for as long as any descendant lives.
        with output.open("w") as out, log.open("w") as err:
            process = subprocess.Popen(
                command, cwd=folder, env=os.environ | variables, stdout=out, stderr=err
            )
        trouble = self._wait(process)
        said = "".join(path.read_text(errors="replace")[-4000:] for path in (output, log))
        assert not trouble, f"{step}: `{shlex.join(command)}` {trouble}\n{said}"
        return output.read_text()

    def kbundle(self, step, *words):
        return json.loads(self.run(step, "-m", "kbundle", *words, "--json"))

    def trace(self, step, report):
        (trace,) = report["traces"]
        return json.loads((self.folder / step / trace["path"]).read_text())

    @cached_property
    def dry_replay(self):
        return self.kbundle("dry", "replay")

    @cached_property
    def bundle(self):
        """The path of a bundle that is made of the dry trace alone."""
        assert self.dry_replay["traces"], "the dry replay wrote no trace"
        self.kbundle("dry", "build")
        self.kbundle("dry", "prune")
        return self.folder / "dry/app.kbundle"

    @cached_property
    def stock(self):
        return self._outcome("stock", **self.stock_variables)

    def served(self, *flags, **variables):
        """Run the program on its bundle, in a new folder. A miss is an error."""
        serve = "-m", "kbundle", "run", self.bundle, "--on-miss", "error", *flags, "--"
        step = f"served-{len([*self.folder.glob('served-*')])}"
        return self._outcome(step, *serve, sys.executable, **variables)

    def _outcome(self, step, *prefix, **variables):
        folder = self.folder / step
        log = folder / "misses.jsonl"
        self.run(step, *prefix, "main.py", "outputs.npz", KBUNDLE_MISS_LOG=str(log), **variables)
        with np.load(folder / "outputs.npz") as arrays:
            outputs = dict(arrays)
        cached = (folder / "caches").rglob("*")
        return Run(
            outputs,
            facts=json.loads((folder / "outputs.json").read_text()),
            compiled=sorted({path.name for path in cached if path.suffix in (".cubin", ".o")}),
            logged=[*map(json.loads, log.read_text().splitlines())] if log.exists() else [],
        )

    def _wait(self, process):
        """Wait for a command, and return what went wrong with it, if anything did."""
        try:
            status = process.wait(self.limit)
        except subprocess.TimeoutExpired:
            stop(process)
            return f"ran past its time limit of {self.limit} s"
        return f"ended with status {status}" if status else None
