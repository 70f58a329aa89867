"""A user's files on one kind of machine, with a project whose one kernel is already shipped."""

import json
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest
from filelock import FileLock

from tests.isolation.machines import USER, on
from tests.project import ROOT, Project

RECIPE = """
    name = "app"
    targets = ["sm_90"]
    [kernels.clear]
    source = "clear.cu"
    entry = "clear"
    grid = 1
    block = 32
    [workloads.main]
    run = ["python", "main.py"]
"""
LAUNCH = """
import os, shutil, subprocess, sys, tempfile, time
from pathlib import Path
import kbundle
kbundle.load(os.environ["BUNDLE"])["clear"](kbundle.empty(32))
home = Path.home()
"""


@cache
def level_of(machine):
    """What the kernel allows there, as util-linux and the kernel itself tell it."""

    def works(*command):
        return not subprocess.run(on(machine, *command), cwd=ROOT, capture_output=True).returncode

    if not works("true") or ("user" not in machine and os.geteuid()):
        return "unavailable"
    if works("unshare", "-m", "true") or works("unshare", "-Urm", "true"):
        return "overlay"
    landlock = "import ctypes; exit(ctypes.CDLL(None).syscall(444, None, 0, 1) < 0)"
    return "landlock" if works(sys.executable, "-c", landlock) else None


class Site(Project):
    """The project is `app` in the home folder, and `elsewhere` is beside that."""

    def __init__(self, root, machine):
        super().__init__(root / "home/app")
        self.root, self.home, self.machine = root, root / "home", machine
        self.env = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(ROOT),
            "HOME": str(self.home),
            "TMPDIR": str(root / "tmp"),
            "BUNDLE": str(self / "app.kbundle"),
            "KBUNDLE_CACHE": str(root / "cache"),
        }
        for name in ("tmp", "elsewhere"):
            (root / name).mkdir()

    def program(self, text, workload=""):
        self.write({"main.py": text, "kbundle.toml": RECIPE + workload})
        return self.write({"main.py": LAUNCH + (self / "main.py").read_text()})

    def hand_over(self):
        if "user" in self.machine and os.geteuid() == 0:
            subprocess.run(["chown", "-hR", f"{USER}:{USER}", self.root], check=True)
        return self

    def start(self, *words):
        command = on(self.machine, sys.executable, "-m", "kbundle", *words)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=self.folder, env=self.env, **pipes)

    def output(self, *words, status=0):
        out, errors = (process := self.start(*words)).communicate(timeout=120)
        assert process.returncode == status, out + errors
        return out, errors

    def json(self, *words, status=0):
        return json.loads(self.output(words[0], "--json", *words[1:], status=status)[0])

    def files(self):
        """All that a user could notice of each file, but for kbundle's own outputs and stores."""
        own = ("kbundle-out", "app.kbundle", "cache")
        found = {}
        for folder, folders, names in os.walk(self.root):
            folders[:] = [name for name in folders if name not in own]
            for path in (Path(folder, name) for name in {*folders, *names} - {*own}):
                found[str(path.relative_to(self.root))] = _state(path)
        return found


def _state(path):
    status = path.lstat()
    about = status.st_mode, status.st_uid, status.st_gid, *os.listxattr(path, follow_symlinks=False)
    if stat.S_ISDIR(status.st_mode):
        return about
    content = path.readlink() if path.is_symlink() else path.read_bytes()
    return *about, status.st_mtime_ns, status.st_nlink, content


@pytest.fixture(scope="session")
def shipped(shared_folder):
    project = Project(shared_folder / "isolation")
    with FileLock(shared_folder / "isolation.lock"), pytest.MonkeyPatch.context() as patch:
        if not (project / "app.kbundle").exists():
            patch.setenv("BUNDLE", "app.kbundle")
            kernel = 'extern "C" __global__ void clear(float* x) { x[threadIdx.x] = 0; }'
            project.write({"kbundle.toml": RECIPE, "clear.cu": kernel, "main.py": LAUNCH})
            project.run("ship")
    return project.folder


@pytest.fixture
def site(machine, shipped):
    """pytest's own folders are closed to other users."""
    wanted = {"full": "overlay", "neither": None}.get(machine.partition("+")[0], "landlock")
    if level_of(machine) != wanted:
        pytest.skip(f"this machine or user cannot play {machine}")
    with tempfile.TemporaryDirectory() as root:
        os.chmod(root, 0o755)
        site = Site(Path(root).resolve(), machine)
        shutil.copytree(shipped, site.folder, dirs_exist_ok=True)
        # Where these packages are installed, a dry run would make their stores.
        for store in ("huggingface/hub", "huggingface/xet", "torch/hub"):
            (site.home / ".cache" / store).mkdir(parents=True)
        yield site


def machines(*names):
    return pytest.mark.parametrize("machine", names)


with_overlay = machines("full", "full+user")
with_landlock = machines("docker", "docker+user")
with_either = machines("full", "full+user", "docker", "docker+user")
