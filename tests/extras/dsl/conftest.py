import json
import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest
from filelock import FileLock

from kbundle.bundle.reader import Bundle
from tests.extras.capture.program import Program
from tests.extras.cuda_build import machine
from tests.project import ROOT

PROGRAMS = Path(__file__).with_name("programs")
GALLERY = ROOT / "gallery"
STRICT = "--host-code", "--on-miss", "error"
NO_COMPILER = {"CC": "/nonexistent", "CXX": "/nonexistent"}
TRACED = "is traced afresh, since "
ABSOLUTE_PATH = re.compile(rb"(?<![\w.>/])/(tmp|usr|home|root|opt)/|site-packages")
collect_ignore = ["programs"]


class Run(NamedTuple):
    launches: list[machine.Launch]
    printed: str
    compiled: bool
    """Whether CuTe's own compiler made a kernel."""
    traced: set[str]
    """The modules whose functions it traced."""


class App(Program):
    def of(self, main, table="host_code = true", devices=("h100",), **files):
        files = {name.replace("_", "."): text for name, text in files.items()}
        return self.capture({"main.py": main.read_bytes(), **files}, table=table, devices=devices)

    def on_machine(self, *command, device="h100", strict=False, status=0, **env):
        own = machine.environment(self / "machines", device=device, strict=strict)
        folder = Path(json.loads(own[machine.VARIABLE])["folder"])
        # Each run has cold caches.
        variables = own | {"HOME": str(folder), "TMPDIR": str(folder)} | env
        done = subprocess.run(
            command, cwd=self.folder, env=variables, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        compiled = any(folder.glob("*.compiles"))
        traced = {name for log in folder.glob("*.traces") for name in log.read_text().split()}
        return Run(machine.launches(variables), done.stdout + done.stderr, compiled, traced)

    def stock(self, *words, **options):
        return self.on_machine("python", "main.py", *words, **options)

    def served(self, *words, flags=STRICT, **options):
        run = "kbundle", "run", "app.kbundle", *flags, "--"
        return self.on_machine(*run, "python", "main.py", *words, **options)

    def after_each(self, imports, changes):
        """By name, what the served program says after each change, which is Python."""
        run = "kbundle", "run", "app.kbundle", *STRICT, "--", "python", PROGRAMS / "changed.py"
        self.on_machine(*run, imports, json.dumps(changes), PYTORCH_NVML_BASED_CUDA_CHECK="1")
        return {name: (self / f"{name}.said").read_text() for name in changes}

    def host_code(self):
        """All of the bundle's artifacts and labelled inputs, as bytes."""
        bundle = Bundle(self / "app.kbundle")
        builds = [bundle.with_inputs(build) for build in bundle.builds]
        inputs = [bundle.inputs(build.tool, build.name) for build in builds]
        return b"".join(
            [str(inputs).encode(), *(bytes(a.data) for b in builds for a in b.artifacts)]
        )

    @property
    def report(self):
        return json.loads((self / "report.json").read_text())


@pytest.fixture(autouse=True)
def _packages():
    if not all(map(find_spec, ["cutlass", "quack", "flash_attn", "tilelang"])):
        pytest.skip("needs CuTe DSL, quack, flash-attn-4 and TileLang")


@pytest.fixture
def app(tmp_path):
    return App(tmp_path / "app")


@pytest.fixture
def shipped(shared_folder, tmp_path):
    """Gives a copy of a program that is shipped once for all tests."""

    def copy(main, *args, **files):
        name = f"{main.parent.name}-{main.stem}"
        with FileLock(shared_folder / f"{name}.lock"):
            if not (shared_folder / name / "report.json").exists():
                made = App(shared_folder / name).of(main, *args, **files)
                made.write({"report.json": json.dumps(made.json("ship"))})
        return App(shutil.copytree(shared_folder / name, tmp_path / "copy"))

    return copy
